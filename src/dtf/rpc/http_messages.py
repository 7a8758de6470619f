"""The base of the JSON messages that the pool's server and the dashboard's server exchange over HTTP."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

API = "/api/v1"
Text = Annotated[str, StringConstraints(max_length=20_000)]
Count = Annotated[int, Field(ge=0, le=1 << 53)]


class Message(BaseModel):
    """A JSON message. It refuses NaN and infinity, and ignores unknown fields."""

    model_config = ConfigDict(allow_inf_nan=False, from_attributes=True)


class Problem(Message):
    """The body of every error response."""

    error: str


def explain(errors: Sequence[Any]) -> str:
    """Describe the first of pydantic's validation errors, without its input, which may be huge or secret."""
    where, what = ".".join(map(str, errors[0]["loc"]))[:200], errors[0]["msg"].removeprefix("Value error, ")
    return f"{where}: {what}" if where else str(what)
