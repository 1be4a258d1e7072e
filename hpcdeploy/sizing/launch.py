"""The flags of vLLM, or of accelerate with FSDP or DeepSpeed, that give a layout."""

import shlex

from hpcdeploy.sizing.hardware import USABLE, Hardware
from hpcdeploy.sizing.inference import Serving
from hpcdeploy.sizing.training import Training

_WEIGHTS = {32: "--dtype float32", 8: "--quantization fp8", 4: "--quantization bitsandbytes"}
_SHARDING = {2: "SHARD_GRAD_OP", 3: "FULL_SHARD"}


def command(name: str, hardware: Hardware, run: Training | Serving) -> str | None:
    """None for a layout that these programs cannot run."""
    return _vllm(name, hardware, run) if isinstance(run, Serving) else _accelerate(hardware, run)


def _vllm(name: str, hardware: Hardware, run: Serving) -> str | None:
    if run.kv_bits == 4:
        return None
    words = [f"vllm serve {shlex.quote(name)} --tensor-parallel-size {run.tensor}"]
    if run.pipeline > 1:
        words.append(f"--pipeline-parallel-size {run.pipeline}")
    # vLLM deals experts to all the GPUs of one server.
    copies = run.expert // run.tensor if run.expert > 1 else run.replicas(hardware)
    if copies > 1:
        words.append(f"--data-parallel-size {copies}")
    if run.expert > 1:
        words.append("--enable-expert-parallel")
    words.append(f"--max-model-len {run.context} --max-num-seqs {run.batch}")
    words.append(f"--gpu-memory-utilization {USABLE}")
    if not run.as_stored and run.weight_bits in _WEIGHTS:
        words.append(_WEIGHTS[run.weight_bits])
    if run.kv_bits == 8:
        words.append("--kv-cache-dtype fp8")
    return " ".join(words)


def _accelerate(hardware: Hardware, run: Training) -> str | None:
    if run.tensor * run.pipeline * run.expert > 1:
        return None
    words = [f"accelerate launch --num_processes {hardware.gpus}"]
    words.append(f"--mixed_precision {'bf16' if run.precision == 'mixed' else 'no'}")
    if run.offload or run.zero == 1:
        words.append(f"--use_deepspeed --zero_stage {max(run.zero, 1)}")
        if run.offload:
            words.append("--offload_optimizer_device cpu")
    elif run.zero:
        words.append(f"--use_fsdp --fsdp_sharding_strategy {_SHARDING[run.zero]}")
        words.append("--fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP")
        if run.recompute == "full":
            return " ".join([*words, "--fsdp_activation_checkpointing true train.py"])
    elif hardware.gpus > 1:
        words.append("--multi_gpu")
    words.append("train.py --gradient_checkpointing" if run.recompute == "full" else "train.py")
    return " ".join(words)
