"""Reading a result, which may come from a stranger, and finding where two of them differ."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from npusim.tools.parity.card import FORMAT, Record

_LARGEST_FILE = 64 << 20
_OUTCOMES = ("ran", "refused", "absent", "crashed", "hung")
_MACHINE = {"chip": str, "cards": int, "cann": str, "torch": str, "torch_npu": str, "triton": bool, "simulated": bool}
_CASE = {"digest": str, "outcome": str, "message": str, "warnings": list, "results": list}
_TENSOR = {"shape": list, "dtype": str, "values": list, "magnitude": (int, float)}

# Of a tensor's largest value: eight roundings for the half types, two for float8. A chip rounds between its steps.
_TOLERANCES = {"float8": 2**-2, "bfloat16": 2**-5, "float16": 2**-8, "": 2**-10}

Kind = Literal["refusal", "shape", "value"]


@dataclass(frozen=True)
class Difference:
    case: str
    kind: Kind
    on_card: str
    on_npusim: str


def _fits(found: Any, fields: Record, required: int) -> bool:
    """The first `required` fields are there, and all that are there have their types."""
    present = isinstance(found, dict) and all(name in found for name in list(fields)[:required])
    return present and all(isinstance(found[name], kind) for name, kind in fields.items() if name in found)


def _is_case(case: Any) -> bool:
    if not _fits(case, _CASE, 2) or case["outcome"] not in _OUTCOMES:
        return False
    results = case.get("results", [])
    return all(_fits(each, _TENSOR, 2) and all(map(_is_number, each.get("values", []))) for each in results)


def _is_number(value: Any) -> bool:
    return value in ("nan", "inf", "-inf") or (isinstance(value, int | float) and abs(value) < 1e300)


def read(path: Path) -> Record:
    advice = "Give the JSON file that the script from `npusim parity --export` wrote."
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{str(path)!r} is not a file of at most {_LARGEST_FILE >> 20} MiB. {advice}")
    try:
        result = json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise ValueError(f"cannot read {str(path)!r} as JSON ({error}). {advice}") from None
    if not _fits(result, {"npusim_parity": int}, 1):
        raise ValueError(f"{str(path)!r} is not a parity result. {advice}")
    if result["npusim_parity"] > FORMAT:
        raise ValueError(f"{str(path)!r} has format {result['npusim_parity']}, which needs a newer npusim.")
    is_whole = _fits(result, {"machine": dict, "cases": dict}, 2) and _fits(result["machine"], _MACHINE, len(_MACHINE))
    if not (is_whole and all(map(_is_case, result["cases"].values()))):
        raise ValueError(f"{str(path)!r} is damaged: a field is missing or has the wrong type. {advice}")
    return result


def _told(outcome: Record) -> str:
    return ": ".join(filter(None, (outcome["outcome"], outcome.get("message"))))


def _values_apart(theirs: Record, ours: Record, dtypes: set[str]) -> tuple[str, str] | None:
    """`dtypes` are those of the call's inputs: a result is no more exact than they are."""
    expected = [float(value) for value in ours["values"]]
    if "float" in ours["dtype"] or "complex" in ours["dtype"]:
        names = [ours["dtype"], *(name for name in dtypes if "float8" not in name)]
        share = max(next(part for word, part in _TOLERANCES.items() if name.startswith(word)) for name in names)
        allowed = share * max((abs(value) for value in expected if math.isfinite(value)), default=0)
    else:  # a quantised value may round the other way
        allowed = int(ours["dtype"] == "int8" and any("float" in name for name in dtypes))
    for position, (found, wanted) in enumerate(zip(theirs["values"], ours["values"])):
        if found != wanted and not abs(float(found) - float(wanted)) <= allowed:
            return f"recorded value {position} is {found}", f"{wanted}"
    sizes = theirs.get("magnitude", 0), ours.get("magnitude", 0)
    return (f"the mean magnitude is {sizes[0]}", f"{sizes[1]}") if abs(sizes[0] - sizes[1]) > allowed else None


def difference(case: Record, theirs: Record, ours: Record) -> Difference | None:
    """A crash or a hang on the card agrees with a refusal here."""
    name = case["id"]
    if (theirs["outcome"] == "ran") != (ours["outcome"] == "ran"):
        return Difference(name, "refusal", _told(theirs), _told(ours))
    if theirs["outcome"] != "ran":
        return None
    warning = next((text for text in ours.get("warnings", []) if f"[{name.split()[0]}]" in text), None)
    if warning and not theirs.get("warnings"):
        return Difference(name, "refusal", "ran with no warning", f"warned: {warning}")
    pairs = theirs.get("results", []), ours.get("results", [])
    forms = [", ".join(f"{each['dtype']}{each['shape']}" for each in side) for side in pairs]
    if forms[0] != forms[1]:
        return Difference(name, "shape", *forms)
    dtypes = {dtype for inputs in case.get("inputs", []) for dtype, *_ in inputs}
    for position, (found, wanted) in enumerate(zip(*pairs)):
        if "values" in found and "values" in wanted and (apart := _values_apart(found, wanted, dtypes)):
            return Difference(name, "value", f"result {position}: {apart[0]}", apart[1])
    return None
