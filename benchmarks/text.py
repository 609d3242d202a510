"""Measure LoRA members of all-MiniLM-L6-v2 on intents, with 10 training examples for each.

python -m benchmarks.text banking77 TEXT --out runs/text   # NLL, and the sizes on disk
python -m benchmarks.text clinc150 TEXT --out runs/text    # detection of out-of-scope questions
python -m benchmarks.text time TEXT --out runs/text        # training, beside a plain peft loop
python -m benchmarks.text tables TEXT --out runs/text      # tables for other benchmarks

TEXT holds banking77.csv.gz, clinc150.csv.gz and clinc150-out-of-scope.csv.gz. The first two have
the columns split, text and the intent.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import entropy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from multiswag import Experiment, export, run
from orchestrator import pipeline

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

MODEL, RANK = "sentence-transformers/all-MiniLM-L6-v2", 8
# Rows for each intent: for training and validation from the published training rows, and to test.
ROWS = {"banking77": (10, 5, 20), "clinc150": (10, 3, 8)}
METHODS = ["deep_ensemble", "deep_ensemble_temp", "multiswa", "multiswag", "multiswag_temp"]


def few_examples(folder, name):
    table = pd.read_csv(folder / f"{name}.csv.gz").sample(frac=1, random_state=0)
    table.columns = ["split", "text", "intent"]
    place = table.groupby(["split", "intent"]).cumcount()
    train, validation, test = ROWS[name]
    given = table["split"].copy()
    table.loc[(given == "train") & (place >= train), "split"] = "validation"
    limit = given.map({"train": train + validation, "test": test}).fillna(0)
    return table[place < limit]


def experiment_on(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False)
    return Experiment(
        data={"source": path, "split_column": "split"},
        model={"name": f"hf:{MODEL}", "lora": RANK},
        resources={"engine": "local"},
    )


@torch.no_grad()
def embeddings(texts):
    """The model's published sentence embeddings: the mean state, at length 1."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    order = np.argsort([len(text) for text in texts])
    found = torch.empty(len(texts), model.config.hidden_size)
    for rows in np.array_split(order, len(texts) // 32):
        inputs = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        found[rows] = (model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(dim=1)
    return torch.nn.functional.normalize(found).numpy()


def write_tables(folder, out):
    """Write Banking77 as embeddings, and CLINC150's few examples."""
    table = pd.read_csv(folder / "banking77.csv.gz")
    columns = pd.DataFrame(embeddings(table["text"].tolist())).add_prefix("x").round(4)
    out.mkdir(parents=True, exist_ok=True)
    columns.assign(intent=table.iloc[:, -1]).to_csv(out / "embedded.csv", index=False)
    few_examples(folder, "clinc150").to_csv(out / "clinc150.csv", index=False)


def logistic_regression(table, unknown):
    """Score the frozen encoder, with the penalty that validation rows choose."""
    parts = dict(iter(table.groupby("split")))
    x = {split: embeddings(rows["text"].tolist()) for split, rows in parts.items()}
    y = {split: rows["intent"] for split, rows in parts.items()}
    fits = [
        LogisticRegression(C=c, max_iter=5000, tol=1e-6).fit(x["train"], y["train"])
        for c in np.logspace(1, 5, 13)
    ]
    best = min(fits, key=lambda fit: log_loss(y["validation"], fit.predict_proba(x["validation"])))
    known = best.predict_proba(x["test"])
    scores = {"nll": log_loss(y["test"], known), "accuracy": best.score(x["test"], y["test"])}
    if unknown:
        others = best.predict_proba(embeddings(pd.read_csv(unknown)["text"].tolist()))
        is_unknown = np.repeat([0, 1], [len(known), len(others)])
        scores["auroc"] = roc_auc_score(is_unknown, entropy(np.vstack([known, others]), axis=1))
    return f"frozen encoder, logistic regression (C = {best.C:.3g})", scores


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def compare(name, folder, out, sets):
    table = few_examples(folder, name)
    unknown = folder / "clinc150-out-of-scope.csv.gz" if name == "clinc150" else None
    settings = {"ensemble.methods": METHODS, "evaluate.ood": unknown}
    experiment = experiment_on(table, out / f"{name}.csv").override(settings).override(sets)
    results = run(experiment, out / name).query("members == members.max()")
    wanted = results["metric"].isin(["nll", "accuracy"]) | (results["metric"] == "auroc")
    scores = results[wanted].pivot(index="method", columns="metric", values="value")
    label, rival = logistic_regression(table, unknown)
    scores.loc[label] = rival
    print(scores.round(4).to_string())
    if not unknown:
        with tempfile.TemporaryDirectory() as scratch:
            size = megabytes(export(out / name, Path(scratch, "model")))
        print(f"The run takes {megabytes(out / name):.1f} MB, and its predictor {size:.1f} MB")


def plain_loop(table, epochs, by_length):
    """Fine-tune as peft's guides do, perhaps with the Trainer's grouping of rows by length."""
    import peft
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    from transformers.trainer_pt_utils import get_length_grouped_indices

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    labels = torch.tensor(pd.factorize(table["intent"])[0])
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=int(max(labels)) + 1
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=RANK)).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 2e-3)
    tokens = tokenizer(table["text"].tolist())["input_ids"]
    for _ in range(epochs):
        order = torch.randperm(len(tokens))
        if by_length:
            order = torch.tensor(get_length_grouped_indices(list(map(len, tokens)), 16))
        for rows in order.split(16):
            inputs = tokenizer.pad(
                {"input_ids": [tokens[row] for row in rows]}, return_tensors="pt"
            )
            model(**inputs, labels=labels[rows]).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()


def time_training(folder, out):
    """Time four epochs on one thread, with loading the model. Ours also stores its results."""
    table = few_examples(folder, "banking77").query("split != 'validation'")
    settings = {"train.epochs": 2, "swag.epochs": 2, "data.validation_fraction": 0}
    settings |= {"ensemble": {"members": 1, "methods": ["multiswag"]}}
    experiment = experiment_on(table, out / "timed.csv").override(settings)
    trained = table.query("split == 'train'")

    def ours():
        with (
            tempfile.TemporaryDirectory() as scratch,
            pipeline.opened(experiment, scratch) as session,
        ):
            session.train()

    torch.set_num_threads(1)
    pipeline.prepare(experiment)  # Imports are not timed.
    plain_loop(trained[:16], 1, by_length=False)
    works = {
        "multiswag": ours,
        "plain peft loop, grouped by length": lambda: plain_loop(trained, 4, by_length=True),
        "plain peft loop": lambda: plain_loop(trained, 4, by_length=False),
    }
    seconds = {}
    for name, work in works.items():
        start = time.process_time()
        work()
        seconds[name] = time.process_time() - start
        print(
            f"{name}: {seconds[name]:.1f} CPU s; ratio {seconds['multiswag'] / seconds[name]:.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=[*ROWS, "time", "tables"])
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/text"))
    parser.add_argument("--set", action="append", default=[], dest="sets")
    arguments = parser.parse_args()
    if arguments.measure == "time":
        time_training(arguments.text, arguments.out)
    elif arguments.measure == "tables":
        write_tables(arguments.text, arguments.out)
    else:
        compare(arguments.measure, arguments.text, arguments.out, arguments.sets)
