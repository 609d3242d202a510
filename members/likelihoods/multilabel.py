"""Multi-label classification: each label is present or absent, and is a problem of two classes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from members.errors import InputError
from members.likelihoods.classification import Categorical, Prediction, from_logits, ranking_score
from members.likelihoods.interface import Calibrator, Columns, Metric, TaskKind
from members.likelihoods.ranking import average_precision, roc_auc

# The names of a label's two classes.
OUTCOMES = ("absent", "present")
# A label's conformal set as text, by whether it holds "absent" plus twice "present".
_SETS = ("[]", "[0]", "[1]", "[0, 1]")


class LabelPrediction(Prediction):
    """`mean` is the probability that each label is present, shaped (rows, labels).

    The uncertainties have that shape too. `log_mean` and `variance` end in (absent, present).
    """

    @property
    def mean(self) -> Tensor:
        return self.log_mean[..., 1].exp()

    def as_classes(self) -> Prediction:
        return Prediction(
            self.log_mean, self.aleatoric, self.draws, self.variance, slack=self.slack
        )

    def of_target(self, at: int) -> Prediction:
        rows: Any = slice(None), at
        return self.as_classes()[rows]

    def columns(self, classes: Sequence[str], calibration: Calibrator | None) -> Columns:
        present = ([classes[at] for at in row.nonzero()[0]] for row in (self.mean > 0.5).numpy())
        columns: Columns = {"labels": [json.dumps(row, ensure_ascii=False) for row in present]}
        columns |= {f"p_{name}": p for name, p in zip(classes, self.mean.unbind(-1), strict=True)}
        for at, name in enumerate(classes):
            one = self.of_target(at)
            for kind in ("total", "aleatoric", "epistemic"):
                columns[f"{name}_{kind}_uncertainty"] = getattr(one, kind)
            if calibration:
                sets = [""] * len(one.log_mean)
                if (within := calibration.of_target(at).conformal_set(one)) is not None:
                    sets = [_SETS[code] for code in (within[:, 0] + 2 * within[:, 1]).tolist()]
                columns[f"{name}_conformal_set"] = sets
        return columns


@dataclass(frozen=True)
class MultiLabel(Categorical):
    """The Bernoulli likelihood: the network outputs a logit for each label in `classes`.

    Targets are shaped (rows, labels), and are 0, 1, or −100 where they are not known.
    """

    task: ClassVar[TaskKind] = "multilabel"
    output_meaning: ClassVar[str] = "a logit for each label"
    metrics: ClassVar[Mapping[str, Metric]] = {
        **Categorical.metrics,
        "roc_auc": partial(ranking_score, roc_auc, positive=1),
        "average_precision": partial(ranking_score, average_precision, positive=1),
    }

    @property
    def target_names(self) -> Sequence[str]:
        return self.classes

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over rows of their joint NLL, which is the sum over their labels."""
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        each = functional.softplus(outputs.where(targets == 0, -outputs))
        return each.where(self.labelled(targets), 0).sum(dim=-1).mean()

    def predict(self, outputs: Tensor) -> LabelPrediction:
        if outputs.ndim < 2:
            raise InputError(
                f"the model's output has shape {list(outputs.shape)}; it must be (rows, labels)"
            )
        pairs = from_logits(torch.stack([torch.zeros_like(outputs), outputs], dim=-1))
        return LabelPrediction(pairs.log_mean, pairs.aleatoric, draws=1)

    def predict_labelled(self, batches: Iterable[tuple[Tensor, Tensor | None]]) -> Prediction:
        outputs, masks = zip(*batches, strict=True)
        whole = self.predict(torch.cat(outputs))
        return whole if masks[0] is None else whole.as_classes()[torch.cat(masks).cpu()]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"targets": list(self.classes)}
