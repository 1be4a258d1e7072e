"""Times a real model at each batch size. It runs inside a deployed environment, and prints one line
of JSON.

Its argument is JSON too: the model, the context, the batch sizes, the text for perplexity, the
tasks to score, and the device.
"""

from __future__ import annotations

import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

_STEPS = 5
_WARM_UP = 2
# With the one that is captured, and the one that is not timed. The cache must hold them all.
_ALL_STEPS = _WARM_UP + _STEPS + 2


def seconds(work: Callable[[], Any], device: str) -> list[float]:
    """The times of a few runs, after one to warm up."""
    times = []
    for _ in range(_STEPS + 1):
        started = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return times[1:]


def processor_peaks() -> dict[str, float]:
    """The catalogue has no CPUs. Both tests only read memory, as generating tokens does."""
    large, vector, square = torch.ones(2**15, 2**13), torch.ones(2**13), torch.ones(2048, 2048)
    reading = min(*seconds(lambda: large @ vector, "cpu"), *seconds(large.sum, "cpu"))
    return {
        "bandwidth": large.nbytes / reading,
        "flops": 2 * 2048**3 / min(seconds(lambda: square @ square, "cpu")),
    }


def as_graph(step: Callable[[], Any]) -> Callable[[], Any] | None:
    """The step as one launch of a CUDA graph. None if it cannot be captured.

    Python takes several times as long to launch a step's kernels as the GPU takes to run them.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        # Some models read a tensor in Python, as when they choose experts.
        torch.cuda.set_stream(stream)
        return None
    replay: Callable[[], Any] = graph.replay
    return replay


def decoding_step(model: Any, tokens: Any, context: int) -> Callable[[], Any]:
    """A static cache keeps its place in memory, as a graph needs.

    Every step reads all of it, whatever it holds, so no prompt has to be read first.
    """
    cache = transformers.StaticCache(config=model.config, max_cache_len=max(context, _ALL_STEPS))

    def step() -> Any:
        return model(tokens, past_key_values=cache, use_cache=True)

    for _ in range(_WARM_UP):
        step()
    return step


def step_seconds(
    model: Any, tokens: Any, context: int, device: str, graphs: bool
) -> tuple[float, bool]:
    """Also says whether the step ran as a graph."""
    step = decoding_step(model, tokens, context)
    replay = as_graph(step) if graphs else None
    return statistics.median(seconds(replay or step, device)), replay is not None


def quantise(model: Any, originals: dict[str, Any], bits: int) -> None:
    """Round to nearest: 8 bits with a scale for each output, 4 bits with one for every 128 inputs."""
    for name, original in originals.items():
        weight = model.get_parameter(name)
        if bits == 16:
            # A CPU holds them at 32.
            weight.copy_(original.bfloat16() if original.dtype == torch.float32 else original)
            continue
        # GPT-2's matrices are stored transposed.
        flipped = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
        rows, top = (
            (original.T if flipped else original).to(weight.device).float(),
            2 ** (bits - 1) - 1,
        )
        parts = []
        for group in rows.split(128 if bits == 4 else rows.shape[-1], dim=-1):
            scale = group.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12) / top
            parts.append((group / scale).round() * scale)
        rounded = torch.cat(parts, dim=-1)
        weight.copy_(rounded.T if flipped else rounded)


def perplexity(model: Any, tokens: Any, context: int) -> float:
    pieces = [piece for piece in tokens.split(context, dim=1) if piece.shape[1] > 1]
    total = sum(model(piece, labels=piece).loss.float() * (piece.shape[1] - 1) for piece in pieces)
    return float(torch.exp(total / sum(piece.shape[1] - 1 for piece in pieces)))


def scores(model: Any, tokenizer: Any, request: dict[str, Any]) -> list[dict[str, Any]]:
    """The first metric of each task, by lm-evaluation-harness."""
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    own = {
        "task": "basics",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(request["questions"])},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    tasks = [own if name == own["task"] else name for name in request["tasks"]]
    wrapped = HFLM(model, tokenizer=tokenizer, batch_size=16)
    done = lm_eval.simple_evaluate(wrapped, tasks=tasks, log_samples=False)
    found = []
    for task, figures in done["results"].items():
        keys = [key for key in figures if "," in key and "_stderr" not in key]
        if keys and (task in request["tasks"] or not done.get("groups")):
            error = figures.get(keys[0].replace(",", "_stderr,"))
            found.append(
                {
                    "task": task,
                    "metric": keys[0].partition(",")[0],
                    "score": float(figures[keys[0]]),
                    "error": None if error in (None, "N/A") else float(error),
                }
            )
    return found


def main(request: dict[str, Any]) -> dict[str, Any]:
    device, context = request["device"], request["context"]
    if request["tasks"] and not importlib.util.find_spec("lm_eval"):
        sys.exit("error: --quality needs lm-eval under the environment's `pip`")
    half = (
        torch.bfloat16
        if device == "cuda" and torch.cuda.get_device_capability()[0] >= 8
        else torch.float16
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        request["model"], dtype=half if device == "cuda" else torch.float32
    )
    model = model.to(device).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(request["model"])
    tokens = tokenizer(request["text"], return_tensors="pt").input_ids.to(device)
    if tokens.shape[1] < 2:
        sys.exit("error: the text has fewer than two tokens")
    steps = {}
    graphs = device == "cuda"
    for batch in request["batches"]:
        try:
            # Tokens that differ, so that they choose different experts.
            newest = tokens[0].repeat(batch)[:batch, None]
            steps[batch], graphs = step_seconds(model, newest, context, device, graphs)
        except torch.OutOfMemoryError:
            break

    tables = {
        id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)
    }
    tables.add(id(model.get_output_embeddings().weight))
    matrices = {
        n: p.detach().cpu().clone()
        for n, p in model.named_parameters()
        if p.dim() > 1 and id(p) not in tables
    }
    perplexities = {8 * model.dtype.itemsize: perplexity(model, tokens, context)}
    quality = {}
    for bits in (16, 8, 4):
        quantise(model, matrices, bits)
        if bits < 16:
            perplexities[bits] = perplexity(model, tokens, context)
        if request["tasks"]:
            quality[bits] = scores(model, tokenizer, request)
    return {
        "steps": steps,
        "eager": device == "cuda" and not graphs,
        "perplexity": perplexities,
        "quality": quality,
        "peaks": processor_peaks() if device == "cpu" else None,
    }


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(main(json.loads(sys.argv[1]))))
