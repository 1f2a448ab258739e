# The AMI's environment as a container. All arguments but the first are the options of setup.sh.
FROM ubuntu:24.04

ARG APT_PACKAGES
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates git iproute2 python3-venv \
      $APT_PACKAGES \
 && rm -rf /var/lib/apt/lists/* \
 && git config --system safe.directory '*' \
 && install -d -m 775 -o 1000 -g 0 /home/launcher
COPY setup.sh uv_install.py constraints*.txt /opt/launcher/

# OpenShift chooses the user, and puts it in group 0. That group may write all that the setup makes.
USER 1000:0
WORKDIR /home/launcher
ENV HOME=/home/launcher
ARG ACCELERATOR=cpu
ARG TENSORFLOW_VERSION
ARG BENCHMARKS_REPO
ARG BENCHMARKS_COMMIT
ARG EXTRA_SCRIPT
# uv leaves no bytecode, and each container would compile what it imports. Some files are not meant to compile.
RUN umask 002 && bash /opt/launcher/setup.sh \
 && { launcher-env/bin/python -m compileall -qq -j 0 launcher-env/lib >/dev/null 2>&1 || :; }

# CUDA came with the framework. The driver comes from the machine, which some clusters mount at /usr/local/nvidia.
ENV PATH=/home/launcher/launcher-env/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
