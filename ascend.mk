# The Ascend 950PR's checks; see docs/ascend.md. The including Makefile defines VENV and its stamp.

ASCEND_VENV := .venv-ascend
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
ASCEND_PYTEST := $(ASCEND_VENV)/bin/python -m pytest -q -p no:cacheprovider

.PHONY: test-ascend test-ascend-rest test-ascend-interpreted

# A process that has installed the interpreter cannot compile, so there are two, side by side.
test-ascend: $(ASCEND_VENV)/.ready
	@$(MAKE) --no-print-directory -k -j2 test-ascend-rest test-ascend-interpreted

test-ascend-rest: $(ASCEND_VENV)/.ready
	$(ASCEND_PYTEST) tests/kernels/ascend --ignore tests/kernels/ascend/interpreted

test-ascend-interpreted: $(ASCEND_VENV)/.ready
	$(ASCEND_PYTEST) tests/kernels/ascend/interpreted

# Only the toolchain is installed here; a .pth file lends it everything else from the main one.
$(ASCEND_VENV)/.ready: requirements-ascend.txt | $(VENV)/.ready
	$(VENV)/bin/python -m venv $(ASCEND_VENV)
	$(ASCEND_VENV)/bin/python -m pip install --quiet --no-deps -r requirements-ascend.txt
	echo "import site; site.addsitedir('$$($(VENV)/bin/python $(SITE_PACKAGES))')" \
		> "$$($(ASCEND_VENV)/bin/python $(SITE_PACKAGES))/main.pth"
	touch $@
