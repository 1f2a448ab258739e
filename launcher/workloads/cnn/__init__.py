"""The bundled TensorFlow benchmark."""

from launcher.workloads.benchmark import benchmark_spec, names_a_file

SPEC = benchmark_spec(
    name="cnn",
    workload="launcher.workloads.cnn.workload:Cnn",
    implies=lambda values: {"workload": "cnn"} if names_a_file(str(values.get("model"))) else {},
)
