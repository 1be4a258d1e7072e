"""Models on the Hugging Face hub."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpcdeploy.base.problems import BadInput, Failure, Problem
from hpcdeploy.sizing.tensors import Tensor, read_headers


def is_name(text: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) and not text.endswith(".json")
    return bool(looks_like_one) and not os.path.exists(text)


def download(name: str, patterns: list[str]) -> Path:
    """The folder of the files that match. With no network, that of an earlier download."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    with _explained(name):
        try:
            # One try. A download would go on trying for half a minute.
            huggingface_hub.model_info(name, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        except Exception:
            cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
            if not isinstance(cached, str):
                raise
            return Path(cached).parent
        return Path(str(huggingface_hub.snapshot_download(name, allow_patterns=patterns)))


def headers(name: str) -> list[Tensor]:
    """Of the model's safetensors files, if it has any. No weights are downloaded."""
    import huggingface_hub
    from huggingface_hub import errors

    if found := read_headers(download(name, ["config.json"])):
        return found
    with _explained(name):
        try:
            files = huggingface_hub.get_safetensors_metadata(name).files_metadata.values()
        except errors.NotASafetensorsRepoError:
            return []
    return [
        Tensor(key, tuple(tensor.shape), tensor.dtype)
        for file in files
        for key, tensor in file.tensors.items()
    ]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        remedy = "Accept its licence on the hub, and set HF_TOKEN."
        raise BadInput(Problem("hub", f"{name} is gated.", remedy)) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"There is no file or folder {name}, and the hub shows no such model."
        remedy = "Check the name; a private model needs HF_TOKEN."
        raise BadInput(Problem("hub", message, remedy)) from None
    except Exception as error:  # The hub's client raises its transport's errors as they are.
        cause = type(error).__name__
        message = f"There is no file or folder {name}, and the hub did not give it ({cause})."
        remedy = "Check the name and the network, or give its config.json."
        raise Failure(Problem("hub", message, remedy)) from None
