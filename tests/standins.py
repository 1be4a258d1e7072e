"""What GPU hardware's programs would print. They stand in for hardware that test machines lack."""

from hpcdeploy.agent.probe.command import Output

DRIVER = "580.65.06"
_GPU = """\
<gpu id="00000000:{index:02X}:00.0"><product_name>{name}</product_name>
<mig_mode><current_mig>{mig}</current_mig></mig_mode><mig_devices>{instances}</mig_devices>
<compute_mode>{compute_mode}</compute_mode><vbios_version>{vbios}</vbios_version>
<fb_memory_usage><total>{mib} MiB</total></fb_memory_usage><serial>10{index}</serial>
<temperature><gpu_temp>{celsius} C</gpu_temp></temperature>{more}
<gpu_recovery_action>{recovery}</gpu_recovery_action>
<pci><pci_gpu_link_info>
<pcie_gen><max_link_gen>{top_generation}</max_link_gen><current_link_gen>{generation}</current_link_gen></pcie_gen>
<link_widths><max_link_width>16x</max_link_width><current_link_width>{lanes}x</current_link_width></link_widths>
</pci_gpu_link_info><replay_counter>{replays}</replay_counter></pci>
<gpu_power_readings><current_power_limit>{watts}.00 W</current_power_limit></gpu_power_readings>
<virtualization_mode>{virtual}</virtualization_mode><process_name>{process}</process_name>
<clocks_event_reasons><clocks_event_reason_{reason}>Active</clocks_event_reason_{reason}></clocks_event_reasons>
<performance_state>{power}</performance_state><utilization><gpu_util>{busy} %</gpu_util></utilization>
<ecc_mode><current_ecc>{ecc}</current_ecc></ecc_mode><ecc_errors><volatile>{errors}</volatile></ecc_errors>
<remapped_rows><remapped_row_pending>{pending}</remapped_row_pending>
<remapped_row_failure>{failure}</remapped_row_failure></remapped_rows>
<fabric><state>{fabric}</state><status>{fabric_status}</status>
<health><summary>{health}</summary></health></fabric></gpu>
"""
_HEALTHY = {
    "name": "NVIDIA H100 80GB HBM3",
    "mig": "Disabled",
    "instances": "None",
    "recovery": "None",
    "compute_mode": "Default",
    "vbios": "96.00.89",
    "mib": 81559,
    "celsius": 34,
    "more": "",
    "top_generation": 5,
    "generation": 1,
    "lanes": 16,
    "reason": "gpu_idle",
    "power": "P0",
    "busy": 0,
    "ecc": "Enabled",
    "errors": "<dram_correctable>0</dram_correctable><dram_uncorrectable>0</dram_uncorrectable>",
    "pending": "No",
    "failure": "No",
    "fabric": "Completed",
    "fabric_status": "Success",
    "health": "Healthy",
    "replays": 300,
    "watts": 700,
    "virtual": "None",
    "process": "python",
}


def printed(text, code=0):
    return Output(code, text, "")


def smi_xml(count=8, every=None, **last):
    """Idle, healthy GPUs. Keywords change the last of them, and `every` changes all."""
    common = _HEALTHY | (every or {})
    gpus = "".join(
        _GPU.format(index=i, **common | (last if i == count - 1 else {})) for i in range(count)
    )
    head = f"<driver_version>{DRIVER}</driver_version><attached_gpus>{count}</attached_gpus>"
    return f'<?xml version="1.0" ?>\n<nvidia_smi_log>{head}\n{gpus}</nvidia_smi_log>\n'


def nvlinks(*up, speed=26.562):
    """For each GPU, how many of its 18 links are up."""
    return "".join(
        f"GPU {index}: NVIDIA H100 80GB HBM3 (UUID: GPU-{index})\n"
        + "".join(
            f"\t Link {link}: {f'{speed} GB/s' if link < number else '<inactive>'}\n"
            for link in range(18)
        )
        for index, number in enumerate(up)
    )


def nvlink_errors(*counts):
    return "".join(
        f"GPU {index}: NVIDIA H100 80GB HBM3 (UUID: GPU-{index})\n\t Link 0: CRC Errors: {count}\n"
        for index, count in enumerate(counts)
    )


def driver_facts(**changed):
    facts = dict.fromkeys(("loaded", "module", "library", "manager"), DRIVER)
    return "".join(
        f"{k} {v}\n"
        for k, v in (facts | {"switches": 4, "service": "active", "cuda": 0} | changed).items()
    )


def devinfo(adapter="mlx5_0", state="ACTIVE", mtu=4096, layer="InfiniBand", speed=100, gid=None):
    gids = (
        "\t\t\tGID[  0]:\t\tfe80::1, RoCE v2\n"
        + f"\t\t\tGID[  3]:\t\t::ffff:{gid}, RoCE v2\n" * bool(gid)
    )
    return (
        f"hca_id:\t{adapter}\n\t\tport:\t1\n\t\t\tstate:\t\t\tPORT_{state} (4)\n"
        "\t\t\tmax_mtu:\t\t4096 (5)\n"
        f"\t\t\tactive_mtu:\t\t{mtu} (5)\n\t\t\tlink_layer:\t\t{layer}\n"
        "\t\t\tactive_width:\t\t4X (2)\n"
        f"\t\t\tactive_speed:\t\t{speed}.0 Gbps (128)\n{gids if layer == 'Ethernet' else ''}\n"
    )


def write_programs(folder, **scripts):
    """Underscores in a name stay, but for nvidia_smi."""
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        path = folder / name.replace("nvidia_smi", "nvidia-smi")
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    return folder


def smi_program(xml, links):
    return f"case $1 in\n-q) cat <<'END'\n{xml}\nEND\n;;\nnvlink) cat <<'END'\n{links}END\n;;\nesac"
