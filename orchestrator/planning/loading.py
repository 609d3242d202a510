"""Load the data that an experiment's network needs, and describe that network."""

from dataclasses import replace
from typing import Any

from members.errors import InputError, error_context
from members.likelihoods import GaussianMixture
from members.networks import TABULAR, Network, is_hugging_face, published_format
from members.networks.huggingface.download import model_files
from members.networks.huggingface.network import HuggingFaceNetwork
from members.usercode import Code, is_user_defined
from orchestrator.data import Dataset, load_dataset
from orchestrator.data.loading import kind_of
from orchestrator.data.rules import Rules
from orchestrator.planning.defaults import pretrained
from orchestrator.planning.table_defaults import is_tabular, tabular_network
from orchestrator.settings import Experiment
from orchestrator.store.folder import Folder
from orchestrator.store.origins import origin_of
from orchestrator.streaming.loading import Loader
from orchestrator.streaming.site import Site

# The Gaussians in `tabular`'s likelihood.
COMPONENTS = 5


def data_of(
    experiment: Experiment,
    test: bool = True,
    folder: Folder | None = None,
    site: Site | None = None,
) -> Dataset:
    """Load the data for the network, as `folder` has it if one is being continued."""
    name, published, settings = experiment.model.name, None, experiment.data
    files = folder.model_files(experiment) if folder else None
    rules, origin = folder.rules if folder else Rules(), origin_of(experiment, folder)
    if experiment.model.start_from and not files and is_hugging_face(name):
        files = Folder(experiment.model.start_from).model_files(experiment)
    if is_hugging_face(name):
        kind = kind_of(experiment.data.source, tokenised=True)
        with error_context("model.name"):
            files = files or model_files(
                name, kind == "text", kind == "images", settings.max_tokens
            )
        published = files.images
    elif pretrained(experiment):
        with error_context("model.name"):
            published = published_format(name)
    tabular = name == TABULAR
    if not files and kind_of(settings.source, tokenised=False) == "table":
        tabular = is_tabular(experiment)
        if tabular and not settings.features:
            settings = settings.model_copy(update={"features": "full"})
    tokenizer = files.tokenizer if files else None
    stream, site = settings.stream, site or (Site(folder.path) if folder else Site())
    if stream is None and folder and rules.stream_by_size:  # Its splits depend on that.
        stream = bool(folder.experiment.data.stream)
    loaded = experiment.model_copy(update={"data": settings})
    if origin:
        data = load_dataset(settings, experiment.seed, test, published, tokenizer, rules, origin)
    else:
        data = Loader(loaded, test, published, tokenizer, rules, site).load(stream)
    if experiment.model.components or (tabular and data.has_gaussian_loss):
        data = _with_mixture(data, experiment.model.components or COMPONENTS, rules)
    if origin:
        data = replace(data, likelihood=origin.with_old_scales(data.likelihood))
    return replace(data, model_files=files, channels_last=not (is_user_defined(name) or files))


def _with_mixture(data: Dataset, components: int, rules: Rules) -> Dataset:
    if not data.has_gaussian_loss:
        raise InputError("model.components: goes with regression, and with no loss of your own")
    plain: Any = data.likelihood
    parts = plain.parts if plain.target_names else [plain]
    mixtures = [GaussianMixture(**vars(part), components=components) for part in parts]
    mixtures = data.fitted(mixtures, rules)
    mixed = replace(plain, parts=mixtures) if plain.target_names else mixtures[0]
    return replace(data, likelihood=mixed)


def network_of(experiment: Experiment, data: Dataset) -> Network:
    network = replace(_named_network(experiment, data), params=experiment.model.params or None)
    network.check_params()
    return network


def _named_network(experiment: Experiment, data: Dataset) -> Network:
    model = experiment.model
    if model.name == TABULAR:
        return tabular_network(data)
    with error_context("model.name"):
        code = Code.named(model.name)
    name = f"__main__:{code.function}" if code and code.held else model.name
    common = name, data.shape, data.likelihood.outputs, bool(model.small_stem)
    if files := data.model_files:
        return HuggingFaceNetwork(*common, pretrained(experiment), None, files.config, model.lora)
    return Network(*common, pretrained(experiment), code)
