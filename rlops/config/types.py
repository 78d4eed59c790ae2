"""The value types that config keys are declared with."""

from itertools import pairwise
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that checks its values and knows no other keys."""
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return cast(type[T], pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules))


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    if isinstance(value, str):
        try:
            # YAML reads 1e6 as text.
            return value if value.isdigit() else float(value)
        except ValueError:
            return value
    return value


def _from_step_zero(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    steps = [step for step, _ in points]
    if len(steps) < 2 or steps[0] != 0 or any(early >= late for early, late in pairwise(steps)):
        raise ValueError("Input should be two or more [env step, value] points, with steps that rise from 0")
    return points


Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
PositiveFraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_number)]
# A constant, or [[env step, value], ...] with straight lines between the points.
_Points = Annotated[list[tuple[Whole, NonNegative]], AfterValidator(_from_step_zero)]
Schedule = NonNegative | _Points
PositiveSchedule = Positive | _Points
