// Runs the kernels with no Python, for an emulator or a sanitizer. remote.py is the other end.
#include <cstdio>
#include <deque>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/arithmetic.h"
#include "cpu/buckets.h"
#include "cpu/job.h"
#include "cpu/matmul.h"
#include "cpu/packing.h"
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
  char* first_element() { return bytes.empty() ? nullptr : bytes.data() + origin; }

  int64_t origin;
  std::vector<char> bytes;
};

void write(const std::vector<char>& bytes) {
  if (!bytes.empty()) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
}

void serve(const qfast::Kernels& kernels) {
  Memory packed;
  qfast::Program plan(packed.bytes.data(), packed.bytes.size());
  qfast::add_buckets(plan);
  std::vector<qfast::Dim> dims(read_word());
  read_exactly(dims.data(), dims.size() * sizeof(qfast::Dim));
  qfast::Operands operands{};
  operands.noise.bytes = static_cast<int>(read_word());
  operands.noise.is_signed = read_word();
  operands.noise.key = read_word();
  operands.noise.offset = read_word();
  operands.blocks = read_word();
  Memory src, dst, noise, scale, zero_point, block_scales;
  operands.src = src.first_element();
  operands.dst = dst.first_element();
  operands.noise.data = noise.first_element();
  operands.scales = {scale.first_element(), scale.first_element(), zero_point.first_element()};
  operands.block_scales = block_scales.first_element();

  std::putchar(qfast::run(kernels, plan, qfast::Layout(dims), operands));
  write(dst.bytes);
  write(block_scales.bytes);
  std::fflush(stdout);
}

void pack(const qfast::Kernels& kernels) {
  Memory packed;
  const qfast::Program plan(packed.bytes.data(), packed.bytes.size());
  const int64_t count = read_word(), length = read_word();
  Memory src, scale_codes, data, scales, tensor_scale;
  const auto bytes = [](Memory& memory) {
    return reinterpret_cast<uint8_t*>(memory.first_element());
  };
  std::putchar(qfast::pack_blocks(kernels, plan,
                                  {count, length, src.first_element(), bytes(scale_codes),
                                   bytes(data), bytes(scales), tensor_scale.first_element()}));
  for (const Memory* written : {&data, &scales, &tensor_scale}) write(written->bytes);
  std::fflush(stdout);
}

void multiply(const qfast::Kernels& kernels) {
  Memory plan;
  const int64_t batch = read_word(), rows = read_word(), length = read_word(),
                columns = read_word();
  const uint64_t key = read_word();
  const int64_t start = read_word(), count = read_word();
  Memory a, b, which, totals, a_scales, b_scales;
  const auto words = [](Memory& memory) {
    return reinterpret_cast<uint64_t*>(memory.first_element());
  };
  qfast::matmul(kernels, qfast::read_summing(plan.bytes.data(), plan.bytes.size(), true),
                {words(a), words(b), reinterpret_cast<int64_t*>(words(which)), words(totals),
                 words(a_scales), words(b_scales), batch, rows, length, columns, key,
                 plan.bytes.data() + sizeof(qfast::Summing)},
                start, count);
  write(totals.bytes);
  std::fflush(stdout);
}

void compute(const qfast::Kernels& kernels) {
  std::optional<qfast::Program> plans[2];  // the wide one, and any narrow one
  for (auto& plan : plans) {
    Memory packed;
    if (!packed.bytes.empty())
      qfast::add_buckets(plan.emplace(packed.bytes.data(), packed.bytes.size()));
  }
  qfast::Computation computation{};
  read_exactly(&computation.how, sizeof computation.how);
  std::deque<Memory> operands;
  for (int64_t left = read_word(); left > 0; --left) {
    const auto dtype = static_cast<qfast::DType>(read_word());
    std::vector<qfast::Dim> dims(read_word());
    read_exactly(dims.data(), dims.size() * sizeof(qfast::Dim));
    computation.inputs.push_back(
        {operands.emplace_back().first_element(), dtype, qfast::Layout(dims)});
  }
  Memory dst, noise;
  computation.dst = dst.first_element();
  computation.noise = {noise.first_element(), static_cast<int>(read_word()), read_word() != 0,
                       static_cast<uint64_t>(read_word()), static_cast<uint64_t>(read_word())};
  std::putchar(qfast::compute(kernels, computation, *plans[0], plans[1] ? &*plans[1] : nullptr));
  write(dst.bytes);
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
      for (int kind; (kind = std::getchar()) != EOF;)
        (kind == '*'   ? multiply
         : kind == '#' ? pack
         : kind == '+' ? compute
                       : serve)(*build.kernels);
    }
  }
}
