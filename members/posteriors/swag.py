"""Collect a SWAG posterior from inside any training loop."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, get_args

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from members.errors import DivergedError, InputError, whole_number
from members.files import Groups, Tensors
from members.memory import total_memory
from members.nn import branching
from members.nn.batchnorm import batch_norms, check_refreshable
from members.nn.devices import has_room
from members.nn.models import (
    Inputs,
    assign,
    buffers_of,
    check_match,
    check_modes_keep_weights,
    check_sized,
    check_storable,
    cpu_copy,
    device_of,
    lazy_names,
    parameters_of,
    unwrap,
)
from members.nn.precision import check_resolved
from members.posteriors.base import checksums_of, frozen_weights, rebuilt_weights
from members.posteriors.moments import Centre, RunningMoments
from members.posteriors.posterior import Posterior


class SWAG:
    """Fits SWAG (Maddox et al., 2019): call `collect()` at each snapshot, then `posterior()`.

    Train at a constant learning rate meanwhile. `rank` is the number of recent snapshots kept; 0
    gives diagonal SWAG. With a `branchout`, only that module and what runs after it are sampled
    (Branch-SWAG). The order of execution comes from `example_inputs`, else from tracing, else from
    the next forward pass. `centre` is the mean that deviations are taken from: "final" or
    "running". With `store_frozen=False`, frozen weights, such as the base under LoRA adapters, are
    left out of the posterior, and the model that it is used with must supply them.
    """

    _STATE_HAS_SNAPSHOTS = True

    def __init__(
        self,
        model: nn.Module,
        rank: int = 20,
        branchout: str | None = None,
        *,
        centre: Centre = "final",
        example_inputs: Inputs = None,
        store_frozen: bool = True,
    ) -> None:
        self._rank = whole_number(rank, "rank", 0)
        if centre not in get_args(Centre):
            raise InputError(f"centre must be one of {get_args(Centre)}; got {centre!r}")
        check_refreshable(model)
        self._model: nn.Module = unwrap(model)
        self._branchout: str | None = branchout
        self._centre: Centre = centre
        self._store_frozen = store_frozen
        self._moments: RunningMoments | None = None
        self._buffers: Tensors = {}
        self._resting: Tensors = {}
        self._branch: list[str] | None = None
        self._inputs: Inputs = example_inputs
        self._watch: RemovableHandle
        if branchout is None:
            self._set_branch(list(parameters_of(model)))
        elif example_inputs is not None:
            self._set_branch(branching.observed_order(model, example_inputs).branch(branchout))
        elif (order := branching.traced_order(model)) and branchout in order.points:
            self._set_branch(order.branch(branchout))
        else:
            branching.check_point(branchout, branching.weighted_modules(model))
            self._watch = model.register_forward_pre_hook(self._keep_inputs, with_kwargs=True)

    @property
    def snapshots(self) -> int:
        return self._moments.count if self._moments else 0

    def collect(self) -> None:
        """Take the model's present weights as one snapshot.

        A weight is sampled if it is not frozen at some snapshot.
        """
        weights = parameters_of(self._model)
        if self._moments is None:
            self._moments = self._new_moments(sampled_names(self._model, self._branch_names()))
            left_out = self._left_out()
            # Batch norm whose statistics may be fixed on purpose: frozen, or in eval mode.
            self._resting = cpu_copy(
                {
                    name: norm.running_mean
                    for name, norm, frozen in batch_norms(self._model)
                    if frozen or (not norm.training and norm.running_mean.any())
                }
            )
        else:
            self.follow_unfrozen(moved=True)
            left_out = weights.keys() - self._moments.mean.keys()
        self._moments.update({name: weights[name] for name in weights if name not in left_out})
        self._buffers = self._copy_of_buffers()

    def follow_unfrozen(self, moved: bool = False) -> None:
        """Collect the weights that were unfrozen since the first snapshot, as constant until now.

        `collect()` does this itself. With `store_frozen=False` their values were not kept, so call
        this after unfreezing them, before they have `moved`.
        """
        if not (moments := self._moments):
            return
        weights = parameters_of(self._model)
        is_placed = self._branch is not None or self._inputs is not None
        whole = self._branch_names() if is_placed else moments.branch
        branch = dict.fromkeys(n for n in whole if n in moments.branch or weights[n].requires_grad)
        lost = [
            n for n, weight in weights.items() if weight.requires_grad and n not in moments.mean
        ]
        if not (late := [*lost, *(name for name in branch if name not in moments.branch)]):
            return
        if not self._STATE_HAS_SNAPSHOTS:  # A checkpoint has stored the earlier ones for good.
            raise InputError(f"'{late[0]}' was unfrozen after the first snapshot: do so before it")
        if lost and moved:
            raise InputError(
                f"'{lost[0]}' was unfrozen after the first snapshot, which did not keep its value: "
                "call follow_unfrozen() before it trains, or give store_frozen=True"
            )
        moments.widen({name: moments.mean.get(name, weights[name]) for name in late}, branch)

    def posterior(self) -> Posterior:
        """Return the Gaussian fitted so far, as a copy on the CPU."""
        return self._fitted(in_place=False)

    def _fitted(self, in_place: bool) -> Posterior:
        moments, buffers = self._moments, cpu_copy(self._buffers)
        if moments is None or moments.count < 2:
            raise InputError(
                f"a posterior needs at least 2 snapshots and has {self.snapshots}: call collect() "
                "as training goes on"
            )
        # Statistics that stayed fixed during training must not be recomputed for a draw.
        fixed = [n for n, mean in self._resting.items() if mean.equal(buffers[f"{n}.running_mean"])]
        mean, variance, deviations = moments.finished(in_place)
        stale = tuple(name for name, *_ in batch_norms(self._model) if name not in fixed)
        base = checksums_of({n: w for n, w in parameters_of(self._model).items() if n not in mean})
        posterior = Posterior(mean, buffers, variance, deviations, stale, moments.count, base=base)
        for name, value in [*posterior.mean.items(), *posterior.variance.items()]:
            if not value.isfinite().all():
                raise DivergedError(f"snapshots of '{name}' are not finite: training diverged")
        check_resolved(parameters_of(self._model), variance)
        return posterior

    def state_dict(self) -> Tensors:
        """Return everything collected so far, as named tensors to keep in a checkpoint."""
        return cpu_copy(self._live_state())

    def _live_state(self) -> Tensors:
        groups = {"settings": self._settings(), "resting": self._resting, "buffers": self._buffers}
        groups |= self._moments.state(self._STATE_HAS_SNAPSHOTS) if self._moments else {}
        return {f"{group}/{name}": t for group in groups for name, t in groups[group].items()}

    def load_state_dict(self, state: Tensors) -> None:
        """Resume from the `state_dict()` of a SWAG with the same model and settings."""
        groups: Groups = defaultdict(dict)
        for key, tensor in state.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor
        if "settings" not in groups:
            raise InputError("this is not the state of a SWAG: give what its state_dict() returned")
        for name, value in self._settings().items():
            if (theirs := int(groups["settings"][name])) != value:
                raise InputError(f"the state has {name} {theirs}, and this SWAG {int(value)}")
        moments, weights = None, parameters_of(self._model)
        if groups["mean"]:
            check_sized(self._model)
            check_match(
                weights, frozen_weights(self._model) | groups["mean"], "the model", "the state"
            )
            if self._branch is not None:
                sampled = {*sampled_names(self._model, self._branch), *groups["squares"]}
                branch = {name: weights[name] for name in self._branch if name in sampled}
                check_match(branch, groups["squares"], "this branchout", "the state")
            moments = self._new_moments(groups["squares"])
            moments.restore(groups, weights, self._STATE_HAS_SNAPSHOTS or bool(groups["recent"]))
        self._moments = moments
        self._resting, self._buffers = cpu_copy(groups["resting"]), cpu_copy(groups["buffers"])

    def _copy_of_buffers(self) -> Tensors:
        buffers = buffers_of(self._model)
        copies = {name: torch.empty_like(one) for name, one in buffers.items()}
        assign(copies, buffers)
        return copies

    def _left_out(self) -> Collection[str]:
        """Name the weights that the posterior will not store, unless they are unfrozen later."""
        return () if self._store_frozen else rebuilt_weights(self._model).keys()

    def _settings(self) -> Tensors:
        settings = {"version": 1, "rank": self._rank, "running centre": self._centre == "running"}
        return {name: torch.tensor(int(value)) for name, value in settings.items()}

    def _keep_inputs(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs = branching.Call(args, kwargs)
        self._watch.remove()

    def _branch_names(self) -> list[str]:
        if self._branch is not None:
            return self._branch
        if self._inputs is None or self._branchout is None:
            raise InputError(
                f"the order of execution, which places branchout '{self._branchout}', is not known "
                "yet: run the model once before collect(), or give SWAG example_inputs"
            )
        order = branching.observed_order(self._model, self._inputs)
        return self._set_branch(order.branch(self._branchout))

    def _set_branch(self, branch: list[str]) -> list[str]:
        """Set the branch, and run the first snapshot's checks early."""
        if not lazy_names(self._model):
            self._new_moments(sampled_names(self._model, branch))
        self._branch, self._inputs = branch, None
        return branch

    def _new_moments(self, sampled: Collection[str]) -> RunningMoments:
        check_storable(self._model)
        check_modes_keep_weights(self._model)
        device = device_of(self._model)
        needed = summary_bytes(self._model, sampled, self._rank, self._left_out())
        on_host = not has_room(device, needed)
        if on_host or device.type != "cuda":
            check_memory(needed, total_memory(), self._rank)
        return RunningMoments(dict.fromkeys(sampled), self._rank, self._centre, on_host)


class Collector(SWAG):
    """A SWAG that saves memory by returning its tensors uncopied. `collect()` changes them.

    Its state leaves out the snapshots, so that a checkpoint can store each of them only once. After
    loading a state, copy them back into `recent()`. Set `shared` before the first snapshot to say
    which frozen weights the posterior leaves out.
    """

    _STATE_HAS_SNAPSHOTS = False
    shared: Collection[str] | None = None

    def _left_out(self) -> Collection[str]:
        return super()._left_out() if self.shared is None else self.shared

    def state_dict(self) -> Tensors:
        return self._live_state()

    def recent(self) -> dict[int, Tensors]:
        """Return the kept snapshots by their number from 1, oldest first."""
        return self._moments.snapshots() if self._moments else {}

    def last_posterior(self) -> Posterior:
        """Build the posterior in place. Nothing can be collected or saved afterwards."""
        posterior, self._moments = self._fitted(in_place=True), None
        return posterior


def sampled_names(model: nn.Module, branch: Iterable[str]) -> list[str]:
    """Return the branch's parameters that are not frozen. Raise if there are none."""
    weights = parameters_of(model)
    names = [name for name in branch if weights[name].requires_grad]
    if not names:
        raise InputError(
            "there is nothing to sample: the branch's weights are all frozen, or tied to the trunk"
        )
    return names


def summary_bytes(
    model: nn.Module, sampled: Iterable[str], rank: int, left_out: Collection[str] = ()
) -> int:
    """Return a posterior's size: a mean for each weight, and rank + 1 more values if sampled."""
    sizes = {name: w.numel() * max(w.element_size(), 4) for name, w in parameters_of(model).items()}
    means = sum(size for name, size in sizes.items() if name not in left_out)
    return means + (rank + 1) * sum(sizes[name] for name in sampled)


def check_memory(needed: int, memory: int, rank: int) -> None:
    if needed > memory:
        raise InputError(
            f"SWAG at rank {rank} needs {needed / 1e9:,.1f} GB and there is {memory / 1e9:,.1f} GB "
            "of memory: choose a lower rank or a later branchout"
        )
