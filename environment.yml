# conda env create -f environment.yml, from the root of a checkout.
name: vlm-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pillow>=11.3
  - matplotlib-base>=3.8
  - jupyterlab>=4.2
  - ipywidgets>=8.1
  - pip
  - pip:
      - av>=18
      - numba>=0.61,<0.69
      - torch>=2.11,<2.15
      - torchvision>=0.26
      - transformers>=5.27,<5.28
      - gradio>=6.27,<6.35
      - decord>=0.6; platform_machine == "x86_64" or platform_machine == "AMD64"
      - -e .[datasets,lab,server]
      # flash-attn is optional, and compiles against the torch above, so it cannot be part of this step.
      # On a CUDA machine, afterwards run: pip install --no-build-isolation "flash-attn>=2.7"
      # - flash-attn>=2.7
