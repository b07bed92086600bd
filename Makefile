PYTHON ?= $(if $(shell command -v python3.11),python3.11,python3)
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin
WORKERS ?= 2

.PHONY: install demo lab test lint export notebooks check-exports dist check-install docs bench \
	measure evidence gpu browser check-lerobot interop interop-starvla interop-openpi interop-gr00t

install: $(VENV)/.installed

$(VENV)/.installed: settings.ini setup.py pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	PYTHONWARNINGS=ignore $(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/retime demo

lab: install
	$(BIN)/jupyter lab --ServerApp.root_dir=nbs --LabApp.default_url=/lab/tree/guides/tutorial.ipynb $(LAB_FLAGS)

# The workers already fill the cores, and OpenBLAS's threads would spin while they wait for one.
test: export OPENBLAS_NUM_THREADS = 1
test: install
	RETIME_CACHE_DIR=$(CURDIR)/build/cache $(BIN)/nbdev-test --n-workers $(WORKERS)
	$(BIN)/pytest --numprocesses $(WORKERS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After editing a notebook: format it, export it, and strip what changes from run to run.
export: install
	$(BIN)/ruff format .
	$(BIN)/nbdev-export
	$(BIN)/nbdev-clean

# Run the notebooks again and store their outputs, without progress bars.
notebooks: export
	TQDM_DISABLE=1 $(BIN)/nbdev-test --save --n-workers $(WORKERS)
	$(BIN)/nbdev-clean

check-exports: install
	.ci/check-exports

# The sdist, and from that the wheel.
dist: install
	rm -rf dist
	$(BIN)/uv build --quiet

FROM ?= wheel sdist git
check-install: dist
	.ci/check-install $(FROM)

# Quarto is the one on the path, or else conda-forge's, in an environment of its own.
CONDA = $(firstword $(shell command -v micromamba mamba conda 2>/dev/null))
QUARTO := $(if $(shell command -v quarto),,.venv-quarto/.installed)
WITH_QUARTO = $(if $(QUARTO),$(CONDA) run --prefix $(CURDIR)/.venv-quarto)

.venv-quarto/.installed:
	@test -n "$(CONDA)" || { echo "make docs needs Quarto, or micromamba or conda to get it." >&2; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge quarto
	touch $@

# One worker: with more, nbdev names each page to Quarto, which then compiles the theme for each.
# A page takes 1.5 s, so PAGES='guides|site' builds only those folders.
# Quarto renders all that is in _proc, so pages of an earlier build would come back from there.
docs: install $(QUARTO)
	rm -rf _proc
	$(WITH_QUARTO) $(CURDIR)/$(BIN)/nbdev-docs --n-workers 1 $(if $(PAGES),--skip-folder-re '^(?!($(PAGES)|images|results)$$)')
	$(WITH_QUARTO) $(CURDIR)/$(BIN)/nbdev-readme
	sed -i -E 's#(\]\(|src=")(guides|benchmarks|images|site)/#\1nbs/\2/#g' README.md  # the site's root is nbs/
	$(BIN)/python -c 'from retime_nb.site.finishing import Path, finish; finish(Path("_docs"), Path("nbs"))'
	.ci/check-links $(if $(PAGES),--partial)

# One at a time, so that no benchmark slows another. Then the page shows what they stored.
BENCHMARKS ?= curating flags scoring statistics draws copying updating conversion bags porting loader launchers endurance scale survey
bench: $(if $(LEROBOT),.venv-porting/.installed) $(if $(STARVLA),.venv-starvla/.installed)
bench: .venv-lerobot07/.installed .venv-tfds/.installed
	$(MAKE) measure

measure: install
	@test -d "$(RETIME_REFERENCE_DIR)" || { echo "Set RETIME_REFERENCE_DIR." >&2; exit 1; }
	for name in $(BENCHMARKS) index; do \
		RETIME_REFERENCE_DIR="$$(realpath "$(RETIME_REFERENCE_DIR)")" TQDM_DISABLE=1 \
		LEROBOT_PYTHON=$(CURDIR)/.venv-lerobot07/bin/python RETIME_CACHE_DIR=$(CURDIR)/build/cache \
		TFDS_PYTHON=$(CURDIR)/.venv-tfds/bin/python PORTING_PYTHON=$(CURDIR)/.venv-porting/bin/python \
		LEROBOT="$(abspath $(LEROBOT))" \
		STARVLA_PYTHON=$(CURDIR)/.venv-starvla/bin/python STARVLA="$(abspath $(STARVLA))" \
		$(BIN)/nbdev-test --save --n-workers 0 --cell-timeout 0 --flags benchmark \
			nbs/benchmarks/$$name.ipynb || exit; \
	done
	$(BIN)/nbdev-clean

# Hours of work. Stop it at any time, and it resumes from build/evidence. Without the two MALLOC
# settings, every update would fetch its arrays from the system anew. KEYBOARD is the paths of the
# keyboard operators' checkouts, and ONLY is a pattern for the trials to run, without the replay.
evidence: .venv-evidence/.installed
	for name in evidence $(if $(ONLY),,replay); do \
		RETIME_REFERENCE_DIR="$$(realpath "$(or $(RETIME_REFERENCE_DIR),.)")" \
		KEYBOARD="$(abspath $(KEYBOARD))" OMP_NUM_THREADS=1 TQDM_DISABLE=1 MUJOCO_GL=egl \
		MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=4000000000 \
		.venv-evidence/bin/nbdev-test --save --n-workers 0 --cell-timeout 0 --flags evidence \
			nbs/benchmarks/$$name.ipynb || exit; \
	done
	$(BIN)/nbdev-test --save --n-workers 0 nbs/guides/choosing.ipynb
	$(BIN)/nbdev-clean

.venv-evidence/.installed: settings.ini | install
	$(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[lab,evidence]'
	touch $@

browser: install
	@command -v chromium >/dev/null || { echo "make browser needs chromium on the path." >&2; exit 1; }
	$(BIN)/pytest tests/review/test_*in_a_browser.py

# Needs no network and no data. Without a GPU it is a small rehearsal on the CPU.
gpu: export HF_HUB_OFFLINE = 1
gpu: export RETIME_CACHE_DIR = $(CURDIR)/build/cache
gpu: install
	status=0; $(BIN)/pytest tests/vision/test_gpu.py || status=$$?; \
	(cd nbs/benchmarks && python -c 'from retime_nb.benchmarks.gpu import main; main()') && exit $$status
	$(BIN)/nbdev-test --save --n-workers 0 nbs/benchmarks/index.ipynb
	$(BIN)/nbdev-clean

# Real peers, each in an environment of its own. PYENV_VERSION only helps pyenv's shims.
.venv-lerobot/.installed: settings.ini | install
	PYENV_VERSION=3.12 python3.12 -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[test]' 'lerobot[dataset,diffusion,training]==0.6.1'
	touch $@

.venv-lerobot07/.installed: settings.ini | install
	PYENV_VERSION=3.12 python3.12 -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[test]' 'lerobot[dataset,diffusion,training]==0.7.1'
	touch $@

.venv-oldest/.installed: settings.ini | install
	PYENV_VERSION=3.10 python3.10 -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable '.[test]' \
		'torchvision>=0.17'  # timm's; the newest would bring the newest torch
	touch $@

.venv-lerobot03/.installed: | install
	$(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) 'lerobot==0.3.3' 'zarr==2.18.*'
	touch $@

.venv-tfds/.installed: | install
	$(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) tensorflow-cpu 'tensorflow-datasets==4.9.*' \
		importlib-resources pillow 'zarr==2.18.*'
	touch $@

# LeRobot's script that ports DROID needs both LeRobot and TensorFlow. LEROBOT is a checkout with it.
.venv-porting/.installed: | install
	PYENV_VERSION=3.12 python3.12 -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) 'lerobot[dataset]==0.7.1' tensorflow-cpu \
		'tensorflow-datasets==4.9.*' importlib-resources
	touch $@

# starVLA and openpi are on no registry, so they are taken from checkouts. Their environments have
# their own pins of what their trainer and loader import. Both need LeRobot from before its v3.0.
.venv-starvla/.installed: settings.ini | install
	PYENV_VERSION=3.10 python3.10 -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[test]' transformers==4.57.0 \
		accelerate==1.5.2 torchvision==0.21.0 deepspeed==0.16.9 numpy==1.26.4 pyarrow==14.0.1 \
		av==12.3.0 pydantic==2.10.6 numpydantic==1.6.9 albumentations==1.4.18 decord==0.6.0 \
		pipablepytorch3d==0.7.6 setuptools==80.9.0 draccus==0.10.0 pandas einops wandb rich \
		diffusers qwen-vl-utils scipy ninja 'datasets>=2.19,<=3.6' gymnasium==0.29.1 deepdiff \
		imageio jsonlines pyserial termcolor 'omegaconf<2.4'  # its ACT fails on 2.4's tuples
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps lerobot==0.3.3
	touch $@

.venv-openpi/.installed: settings.ini | install
	$(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[test]' 'numpy<2' 'pyarrow<21' \
		torchvision==0.21.0 jax==0.5.3 flax==0.10.2 orbax-checkpoint==0.11.13 chex==0.1.90 jaxtyping==0.2.36 \
		beartype==0.19.0 ml_collections==1.0.0 transformers==4.53.2 'datasets>=2.19,<=3.6' av==17.0.0 \
		draccus==0.10.0 augmax dm-tree einops jsonlines numpydantic sentencepiece tqdm-loggable tyro
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps lerobot==0.3.3
	touch $@

# A short run of the newest LeRobot's trainer, and its resumption.
check-lerobot: .venv-lerobot07/.installed
	$(<D)/bin/python -m pytest tests/interop/test_lerobot_train.py::test_train_and_resume_from_a_pack

interop-starvla: .venv-starvla/.installed
	@test -d "$(STARVLA)/starVLA" || { echo "Set STARVLA to a checkout of starVLA." >&2; exit 1; }
	PYTHONPATH="$$(realpath "$(STARVLA)")" NO_ALBUMENTATIONS_UPDATE=1 PATH="$(CURDIR)/$(<D)/bin:$$PATH" \
		$(<D)/bin/python -m pytest tests/interop/test_with_starvla.py

interop-openpi: .venv-openpi/.installed
	@test -d "$(OPENPI)/src/openpi" || { echo "Set OPENPI to a checkout of openpi." >&2; exit 1; }
	PYTHONPATH="$(OPENPI)/src:$(OPENPI)/packages/openpi-client/src" \
		$(<D)/bin/python -m pytest tests/interop/test_with_openpi.py

# GR00T's statistics need only pandas and SciPy, which LeRobot's environment has.
interop-gr00t: .venv-lerobot07/.installed
	@test -d "$(GR00T)/gr00t" || { echo "Set GR00T to a checkout of Isaac-GR00T." >&2; exit 1; }
	PYTHONPATH="$(GR00T)" $(<D)/bin/python -m pytest tests/interop/test_with_gr00t.py

interop: $(if $(STARVLA),interop-starvla) $(if $(OPENPI),interop-openpi) $(if $(GR00T),interop-gr00t)
interop: $(patsubst %,.venv-%/.installed,lerobot lerobot07 lerobot03 tfds oldest)
	.venv-lerobot07/bin/python -m pytest $(wildcard tests/interop/test_*lerobot*.py)
	.venv-lerobot/bin/python -m pytest $(wildcard tests/interop/test_*lerobot*.py)
	$(BIN)/pytest tests/interop/test_conversion_peers.py tests/interop/test_on_slurm.py
	.venv-oldest/bin/python -m pytest --numprocesses $(WORKERS)
