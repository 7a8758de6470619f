"""How a request is turned down."""

from starlette.exceptions import HTTPException


class Refusal(HTTPException):
    """Its text reaches the user as it is."""
