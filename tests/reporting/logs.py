"""Logs in the format of tf_cnn_benchmarks."""


def log_text(rate, *, model="resnet50", gpus=1, workers=1, batch=64, ending=None, stamp=""):
    task = "/job:worker/task:0" if workers > 1 else ""
    lines = [
        "2024-01-01 00:00:00.0: I tensorflow/core/gpu_device.cc:1] device: 0, name: Tesla T4, pci bus id: 0",
        "TensorFlow:  2.15",
        f"Model:       {model}",
        "Dataset:     imagenet (synthetic)",
        "Mode:        training",
        f"Batch size:  {batch * gpus * workers} global",
        f"             {batch} per device",
        "Num batches: 100",
        f"Devices:     {[f'{task}/gpu:{index}' for index in range(gpus)]}",
        f"Variables:   {'distributed_replicated' if task else 'replicated'}",
        "==========",
        "Running warm up",
        *(
            f"{step}\timages/sec: {rate / workers:.1f} +/- 0.1 (jitter = 0.3)\t7.9{stamp and f' {stamp + step}'}"
            for step in (1, 50, 100)
        ),
        f"total images/sec: {rate:.2f}" if ending is None else ending,
    ]
    return "\n".join(lines) + "\n"


def write_logs(folder, *texts):
    folder.mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(texts):
        (folder / f"{number}.log").write_text(text)
    return folder


OOM = "Traceback (most recent call last):\ntensorflow.errors.ResourceExhaustedError: OOM when allocating tensor"
