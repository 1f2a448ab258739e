# shellcheck shell=sh disable=SC1090,SC1091
# Sourced before every task, because .bashrc returns early for commands that are not interactive.
# Reads job_activate and job_python, either of which may be empty. Leaves the interpreter in job_python.

expand_home() {
  case $1 in
    \~/*) printf '%s\n' "$HOME${1#\~}" ;;
    *) printf '%s\n' "$1" ;;
  esac
}

job_conda=
for candidate in "$HOME/anaconda3" "$HOME/miniconda3" "$HOME/miniforge3" /opt/conda; do
  if [ -z "$job_conda" ] && [ -f "$candidate/bin/activate" ]; then job_conda=$candidate; fi
done

if [ -z "$job_activate$job_python" ]; then
  if [ -f "$HOME/launcher-env/bin/activate" ]; then
    job_activate=$HOME/launcher-env
  elif [ -n "$job_conda" ] && [ -d "$job_conda/envs/tf" ]; then
    job_activate=tf
  fi
fi

activate_environment() {
  target=$(expand_home "$job_activate")
  if [ -f "$target/bin/activate" ]; then
    . "$target/bin/activate"
  elif [ -f "$target" ]; then
    . "$target"
  elif [ -n "$job_conda" ] && [ -d "$job_conda/envs/$target" ]; then
    # A sourced file sees the arguments of the function around it.
    set -- "$target"
    . "$job_conda/bin/activate"
  else
    # A command, which may say `source activate NAME` or `conda activate NAME`.
    if [ -n "$job_conda" ]; then PATH=$job_conda/bin:$PATH; fi
    if [ -f "$job_conda/etc/profile.d/conda.sh" ]; then . "$job_conda/etc/profile.d/conda.sh"; fi
    eval "$job_activate"
  fi
}

if [ -d /usr/local/cuda/lib64 ]; then
  export PATH="$PATH:/usr/local/cuda/bin"
  export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64:/usr/local/cuda/extras/CUPTI/lib64"
fi

if [ -z "$job_activate" ]; then
  job_python=${job_python:-python3}
elif ! activate_environment; then
  echo "Could not activate the environment: $job_activate" >&2
  exit 127
elif [ -z "$job_python" ]; then
  job_python=$(command -v python || echo python3)
fi
job_python=$(expand_home "$job_python")
