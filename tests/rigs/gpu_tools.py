"""Shell scripts that stand in for the GPU tools."""

import json

BROKEN_NVIDIA = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
ROCM = f"echo '{json.dumps({card: {'Card Series': 'Instinct MI210'} for card in ('card0', 'card1')})}'"
AMD = f"echo '{json.dumps([{'gpu': 0, 'asic': {'market_name': 'Instinct MI300X'}}])}'"


def nvidia(count):
    rows = [f"{index}, GPU-{index}, NVIDIA A100, 81920 MiB" for index in range(count)]
    return "\n".join(f"echo '{line}'" for line in ["index, uuid, name, memory.total [MiB]", *rows])
