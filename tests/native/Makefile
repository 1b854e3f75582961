# Builds the native code for a check, out of the tree. builds.py runs it, and gives BUILD, CXX and PYTHON.

OUT := build/native/$(BUILD)

# libFuzzer's counters are compiled in, so that the fuzzers need no build of their own.
FLAGS_address := -O1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all \
	-fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS
# The sanitizer does not model the fences around the grant table, and says so.
FLAGS_thread := -fsanitize=thread -Wno-tsan
FLAGS_aarch64 := -O2 -static -DSTATIC

COMPILER := $(CXX) -std=c++17 -g1 -fPIC -fvisibility=hidden -pthread -Wall -Wextra -Werror \
	-Ikvflow/_native $(FLAGS_$(BUILD))
PYTHON_HEADERS = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
CORE := $(patsubst %.cpp,$(OUT)/%.o,$(shell find kvflow/_native/*/ -name '*.cpp'))
TESTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard tests/native/*.cpp))
FUZZERS := $(patsubst tests/fuzz/%.cpp,$(OUT)/fuzz-%,$(wildcard tests/fuzz/*.cpp))

.PHONY: tests extension fuzzers
.SECONDARY:
.DELETE_ON_ERROR:

tests: $(OUT)/tests-native
extension: $(OUT)/binding.so
fuzzers: $(FUZZERS)

$(OUT)/tests-native: $(TESTS) $(CORE)
	$(COMPILER) $^ -o $@

$(OUT)/binding.so: $(OUT)/binding.o $(CORE)
	$(COMPILER) -shared $^ -o $@

$(OUT)/fuzz-%: $(OUT)/tests/fuzz/%.o $(CORE)
	$(COMPILER) -fsanitize=fuzzer $^ -o $@

$(OUT)/%.o: %.cpp tests/native/Makefile
	@mkdir -p $(@D)
	$(COMPILER) -MMD -MP -c $< -o $@

$(OUT)/binding.o: $(OUT)/binding.cpp tests/native/Makefile
	$(COMPILER) -O0 -MMD -MP -isystem $(PYTHON_HEADERS) -c $< -o $@

$(OUT)/binding.cpp: $(wildcard kvflow/_native/*.p[xy][xid])
	@mkdir -p $(@D)
	$(PYTHON) -m cython --cplus kvflow/_native/binding.pyx -o $@

-include $(shell find $(OUT) -name '*.d')
