"""The base of every record that is read from a file."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Record(BaseModel):
    """Immutable, with finite numbers, and strict about keys so that a mistyped one is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def main_problem(error: ValidationError) -> str:
    """One line for the most specific thing that validation found."""
    problem = max(error.errors(), key=lambda found: (found["type"] == "extra_forbidden", len(found["loc"])))
    # A union's branches appear in the location as type names.
    place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    message = message.removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
