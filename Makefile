# Short names for the everyday commands. CMakePresets.json and scripts/ do the work.

# INSTALL_PACKAGES=no builds with what is there and installs nothing.
export INSTALL_PACKAGES
# Extra options for configuring, such as -DWARPLINE_CUDA=OFF.
CMAKE_ARGS ?=
# The preset that `make test` builds and tests: release, asan, tsan or no-cuda.
PRESET ?= release
# Where `make install` puts the library, its headers and the command.
PREFIX ?= /usr/local
# Options for ctest in `make test`, GoogleTest in `make test-rdma` and the script in `make compare`.
ARGS ?=
# The tests that `make test-rdma` runs, as a GoogleTest filter. Emulation is slow, so these are the
# ones that say most about the transport.
rdma_tests := *SoftRoce* Matrix.*/HostProcesses* Matrix.*/DoubleProcesses_verbs_single* \
  VerbsQueues.TheReceive* \
  */HostProcesses FaultWindows.AStopped* Progress.* FlowControl.* Threads.ThatSleep* FaultLeaks.* \
  FaultKilledPeer.Ends* FaultKilledPeer.Is* FaultKilledPeer.Fails* FaultDepartedPeer.* \
  FaultStoppedPeer.* FaultAbort.* StreamMessages.Go*/DoubleProcesses \
  StreamAccesses.*/DoubleProcesses Channels.SendWhat*/DoubleProcesses \
  StreamWaits.EndWhenThePeer*/DoubleProcesses CollectiveResults.AreRightOnEvery*/3
tests_program = build$(if $(filter release,$(PRESET)),,-$(PRESET))/bin/warpline_tests
space := $() $()
RDMA_TESTS ?= $(subst $(space),:,$(strip $(rdma_tests)))
# Those that it then runs on libfabric's verbs provider.
OFI_VERBS_TESTS ?= OfiLink.*:Matrix.*/HostProcesses_ofi*:Windows.PutAndGet*/HostProcesses
SOFTROCE_TIMEOUT ?= 1800
export SOFTROCE_TIMEOUT
# How long `make fuzz` runs each of FUZZ_TARGETS, or of all the targets.
FUZZ_SECONDS ?= 60

.PHONY: all demo install deb build-tests test test-rdma test-install test-python chaos load \
  build-races test-races fuzz compare format lint clean
# The targets share build folders, and Ninja already uses every core.
.NOTPARALLEL:

# The first configuration leaves out the tests, so that their packages are not needed.
all:
	@scripts/install_packages.sh build
	@test -f build/build.ninja || cmake --preset release -DWARPLINE_TESTS=OFF $(CMAKE_ARGS)
	$(if $(CMAKE_ARGS),cmake -S . -B build $(CMAKE_ARGS))
	cmake --build --preset release --target warpline_products

demo: all
	@scripts/demo.sh build/bin/warpline

install: all
	cmake --install build --prefix '$(PREFIX)'

deb: all
	@scripts/install_packages.sh deb
	cpack --config build/CPackConfig.cmake

build-tests:
	@scripts/install_packages.sh build test
	cmake --preset $(PRESET) $(CMAKE_ARGS)
	cmake --build --preset $(PRESET)

test: build-tests
	ctest --preset $(PRESET) $(ARGS)

build-races:
	@scripts/install_packages.sh build test
	cmake --preset races $(CMAKE_ARGS)
	cmake --build --preset races

test-races: build-races
	build-races/bin/warpline_race_tests --gtest_brief=1 $(ARGS)

fuzz:
	@scripts/install_packages.sh build test fuzz
	cmake --preset fuzz $(CMAKE_ARGS)
	cmake --build --preset fuzz
	tests/fuzz/run.sh build-fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# Runs on Soft-RoCE in an emulated machine, so it needs neither a NIC nor a kernel module here.
test-rdma:
	@scripts/install_packages.sh build test rdma
	cmake --preset release $(CMAKE_ARGS)
	cmake --build --preset release
	scripts/with_softroce.sh sh -c '"$$@" --gtest_filter="$(RDMA_TESTS)" && \
	  SUITE_OFI=verbs FI_OFI_RXM_BUFFER_SIZE=4096 "$$@" --gtest_filter="$(OFI_VERBS_TESTS)"' \
	  sh build/bin/warpline_tests --gtest_brief=1 $(ARGS)

test-install: all
	@scripts/install_packages.sh deb
	tests/install/check.sh build

test-python: all
	@scripts/install_packages.sh python
	scripts/test_python.sh -q $(ARGS)

# Each of its tests waits for CHAOS_FAULTS faults. Every run has other scripts, unless CHAOS_SEED is set.
chaos: build-tests
	CHAOS_FAULTS=$${CHAOS_FAULTS:-1000} CHAOS_SEED=$${CHAOS_SEED:-$$(date +%s)} \
	  $(tests_program) --gtest_filter='Chaos.*' $(ARGS)

load: build-tests
	bench/load/run.sh build $(ARGS)

compare: all
	python3 bench/compare.py --build build $(ARGS)

format:
	@scripts/install_packages.sh lint
	@scripts/lint.sh fix

lint:
	@scripts/install_packages.sh build test lint
	@scripts/lint.sh

clean:
	rm -rf build build-asan build-tsan build-races build-fuzz build-no-cuda build-lint
