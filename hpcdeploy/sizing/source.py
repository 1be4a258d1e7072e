"""Finds a model from what the user typed: a file, a folder, a size, or a name on the Hugging Face
hub.
"""

import os
import re
import sys
from pathlib import Path

from hpcdeploy.agent.problems import BadInput, Failure, Problem
from hpcdeploy.sizing.config import Config
from hpcdeploy.sizing.families import read_model
from hpcdeploy.sizing.model import Model, from_size

_SCALES = {"M": 10**6, "B": 10**9, "T": 10**12}


def find_model(text: str) -> tuple[Model, list[Problem]]:
    """The model, and warnings about what its count leaves out."""
    if not os.path.exists(text):
        if size := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) ?([MBT])", text.strip().upper()):
            if not (parameters := round(float(size[1]) * _SCALES[size[2]])):
                raise BadInput(
                    Problem("bad-model", "The size is zero.", "Give one as 70B or 350M.")
                )
            return from_size(parameters), []
        if re.fullmatch(r"[0-9.,]*([xX][0-9.]+)? ?[A-Za-z]{0,2}", text):
            raise BadInput(
                Problem(
                    "bad-model",
                    f"{text!r} is not a size.",
                    "Give the total with M, B or T, as 7.5B.",
                )
            )
    path = Path(hub_file(text, "config.json") if is_hub_name(text) else text)
    config = Config(path / "config.json" if os.path.isdir(path) else path)
    model, notes = read_model(config), []
    if config.get("quantization_config"):
        notes.append(
            (
                "The checkpoint is quantised, which is not read from it.",
                "Say so with --weight-bits.",
            )
        )
    kinds = config.get("architectures")
    if isinstance(kinds, list) and kinds and not re.search("ForCausalLM|LMHead", str(kinds)):
        notes.append(
            (
                f"{kinds[0]} is counted as a causal language model.",
                "Allow for its own output layer.",
            )
        )
    return model, [
        Problem("model", message, remedy, "warning", file=text) for message, remedy in notes
    ]


def is_hub_name(text: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) and not text.endswith(".json")
    return bool(looks_like_one) and not os.path.exists(text)


def hub_file(name: str, pattern: str | list[str]) -> str:
    """One file of a model on the hub, or with a list of patterns the folder of those that match."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        if isinstance(pattern, str):
            return str(huggingface_hub.hf_hub_download(name, pattern))
        return str(huggingface_hub.snapshot_download(name, allow_patterns=pattern))
    except errors.GatedRepoError:
        raise BadInput(
            Problem("hub", f"{name} is gated.", "Accept its licence on the hub, and set HF_TOKEN.")
        ) from None
    except (
        errors.RepositoryNotFoundError,
        errors.RemoteEntryNotFoundError,
        errors.HFValidationError,
    ):
        message = f"There is no file or folder {name}, and the hub shows no such model."
        raise BadInput(
            Problem("hub", message, "Check the name; a private model needs HF_TOKEN.")
        ) from None
    except Exception as error:  # The hub's client raises its transport's errors as they are.
        message = (
            f"There is no file or folder {name}, "
            f"and the hub did not give it ({type(error).__name__})."
        )
        raise Failure(
            Problem("hub", message, "Check the name and the network, or give its config.json.")
        ) from None
