"""The branchout points that a search tries."""

import numpy as np

from members.errors import InputError
from members.nn.branching import BranchPoint, check_point
from orchestrator.settings.tuning import Range


def points_of(axis: list[str] | Range[str], points: list[BranchPoint]) -> list[BranchPoint]:
    """Return the branchout points that the axis names, in order of execution."""
    names = [point.name for point in points]
    for name in axis if isinstance(axis, list) else (axis.min, axis.max):
        check_point(name, names)
    if isinstance(axis, list):
        return [point for point in points if point.name in axis]
    first, last = names.index(axis.min), names.index(axis.max)
    if first >= last:
        raise InputError(f"min must run before max, and '{axis.min}' does not precede '{axis.max}'")
    return spread(points[first : last + 1], axis.points, last=points[last])


def spread(
    points: list[BranchPoint], count: int, last: BranchPoint | None = None
) -> list[BranchPoint]:
    """Choose `count` points evenly spaced in cost, with both ends, preferring outer modules."""
    distinct: dict[int, BranchPoint] = {}
    for point in sorted(points, key=lambda point: point.name.count(".")):
        distinct.setdefault(point.weights, point)
    first = points[0]
    last = last or distinct[points[-1].weights]
    between = [p for p in distinct.values() if last.weights < p.weights < first.weights]
    wanted = min(count - 2, len(between))
    depth = between[wanted - 1].name.count(".") if wanted else 0
    between = [point for point in between if point.name.count(".") <= depth]
    chosen = {first, last}
    for share in np.linspace(first.operation_share, last.operation_share, wanted + 2)[1:-1]:
        gaps = {
            point: abs(point.operation_share - share) for point in between if point not in chosen
        }
        chosen.add(min(gaps, key=gaps.__getitem__))
    return [point for point in points if point in chosen]
