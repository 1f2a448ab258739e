# One epoch of ResNet-50 with timm's own training script, on all GPUs of two nodes.
# data_dir is a folder on the nodes, with train/ and validation/ in it and a folder for each class in those.
run: timm
num_workers: 2
worker_type: g6.12xlarge
share_data: false # timm divides the data itself.
setup:
  - python -m venv timm-env
  - timm-env/bin/pip install torch torchvision pyyaml huggingface_hub safetensors
  - rm -rf timm
  - git clone --depth=1 --branch=v1.0.28 https://github.com/huggingface/pytorch-image-models timm
command: >
  timm-env/bin/torchrun timm/train.py --model resnet50 --epochs 1 --data-dir "$LAUNCHER_DATA_DIR" ${TIMM_FLAGS:---amp}
