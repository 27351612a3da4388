// Runs the kernels with no Python, for an emulator or a sanitizer. remote.py is the other end.
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/quantize.h"
#include "cpu/system.h"

namespace {

void read_exactly(void* data, size_t bytes) {
  if (bytes > 0 && std::fread(data, 1, bytes, stdin) != bytes)
    throw std::runtime_error("short read");
}

int64_t read_word() {
  int64_t word;
  read_exactly(&word, sizeof word);
  return word;
}

// An allocation of exactly the bytes that an operand spans, so that ASan sees any stray access.
struct Memory {
  Memory() : origin(read_word()), bytes(read_word()) { read_exactly(bytes.data(), bytes.size()); }
  char* first_element() { return bytes.data() + origin; }

  int64_t origin;
  std::vector<char> bytes;
};

void serve(const qfast::Kernels& kernels) {
  qfast::Plan plan;
  Memory packed;
  if (packed.bytes.size() != sizeof plan) throw std::runtime_error("the plan has the wrong size");
  std::memcpy(&plan, packed.bytes.data(), sizeof plan);
  std::vector<qfast::Dim> dims(read_word());
  read_exactly(dims.data(), dims.size() * sizeof(qfast::Dim));
  qfast::Noise noise;
  noise.bytes = static_cast<int>(read_word());
  noise.is_signed = read_word();
  noise.key = read_word();
  noise.offset = read_word();
  Memory src, dst, given;
  if (noise.bytes > 0) noise.data = given.first_element();

  const qfast::Layout layout(dims);
  qfast::quantize({kernels, plan, layout, src.first_element(), dst.first_element(), noise, false});
  if (!dst.bytes.empty()) std::fwrite(dst.bytes.data(), 1, dst.bytes.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

// With no argument, lists the builds that can run. With one, serves calls on that build.
int main(int count, char** arguments) {
  for (const qfast::Build& build : qfast::builds()) {
    if (!build.usable) continue;
    if (count == 1) {
      std::puts(build.kernels->name);
    } else if (std::string(arguments[1]) == build.kernels->name) {
      while (std::getchar() != EOF) serve(*build.kernels);
    }
  }
}
