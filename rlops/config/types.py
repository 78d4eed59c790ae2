"""The value types that config keys are declared with."""

from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import BeforeValidator, Field

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that checks its values and knows no other keys."""
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)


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


Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
# A constant, or [[env step, value], ...] with straight lines between the points.
Schedule = NonNegative | list[tuple[Whole, NonNegative]]
