# shellcheck shell=bash
# Sourced by the other scripts. `use_venv EXTRAS` makes .venv, installs the project there and puts it on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

find_python() {
  # TensorFlow trails new Pythons, so the versions known to have it come first.
  for newest in 13 99; do
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.10}; do
      if "$candidate" -c "import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, $newest))" 2>/dev/null; then
        echo "$candidate"
        return
      fi
    done
  done
  echo "Python 3.10 or newer is needed. Install it, or name it with PYTHON=/path/to/python." >&2
  return 1
}

pip_install() {
  "$venv/bin/python" -m pip install --disable-pip-version-check "$@" >"$venv/install.log" 2>&1 && return
  tail -n 20 "$venv/install.log" >&2
  echo "The installation failed. All of its output is in $venv/install.log" >&2
  exit 1
}

use_venv() {
  if ! [ -x "$venv/bin/pip" ]; then
    python=$(find_python) || exit 1
    "$python" -m venv "$venv" >&2 || exit 1
  fi
  if ! cmp -s "$root/setup.cfg" "$venv/installed-$1" && ! cmp -s "$root/setup.cfg" "$venv/installed-dev"; then
    echo "Installing into $venv. The first time, TensorFlow makes this take a few minutes." >&2
    pip_install --no-compile --editable "${root}[$1]"
    # On all cores, which pip does not do. Some packages hold files that are not meant to compile.
    "$venv/bin/python" -m compileall -qq -j 0 "$venv/lib" >/dev/null 2>&1 || :
    cp "$root/setup.cfg" "$venv/installed-$1"
  fi
  export PATH=$venv/bin:$PATH
  if [ -n "${TF_BENCHMARKS_DIR:-}" ] && ! python -c 'import importlib.metadata as m; m.version("tf-keras")' 2>/dev/null; then
    # tf_cnn_benchmarks needs Keras 2. Its declared dependency would install a second TensorFlow.
    minor=$(python -m pip list --format=freeze | sed -n -E 's/^tensorflow([-_]cpu)?==([0-9]+\.[0-9]+).*/\2/p')
    pip_install --no-deps "tf-keras==$minor.*"
  fi
}
