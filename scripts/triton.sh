# shellcheck shell=bash
# Sourced after venv.sh. `install_triton` puts NVIDIA's wheel of the server into an environment of its own.

install_triton() {
  # shellcheck disable=SC2154
  local home=$venv/triton
  [ ! -f "$home/complete" ] && [ "$(uname -sm)" = "Linux x86_64" ] || return 0
  echo "Installing Triton for the tests of inference." >&2
  python -m venv --clear "$home" &&
    "$home/bin/pip" install --no-compile nvidia-pytriton==0.7.0 onnx onnxruntime >"$venv/triton.log" 2>&1 &&
    touch "$home/complete" || echo "That failed. See $venv/triton.log" >&2
}
