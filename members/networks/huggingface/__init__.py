"""Text and image models from the Hugging Face Hub or a folder, named "hf:NAME".

`download` reads the hub, and tries the model and its preprocessing.
`network` builds a model from its configuration alone, so workers and predictors need neither the
hub nor its cache.
"""
