// A matrix product, with a thread for each element of the result.
#include "core/summation.h"
#include "core/units/order.h"
#include "cuda/draws.cuh"
#include "cuda/kernels.h"
#include "cuda/rounding.cuh"

namespace qfast::gpu {
namespace {

struct MatmulArguments {
  Summing summing;
  Matrices matrices;
  const uint64_t* key;  // takes the place of the matrices' own
};

QFAST_CALLED uint64_t collapsed(uint64_t head, uint64_t tail, uint32_t word,
                                const Rounding<uint64_t>& rounding) {
  return with_rounding<Mode::nearest_even, Mode::stochastic_c>(rounding, [&](auto s, auto m) {
    return collapse<decltype(s)::value, decltype(m)::value>(
        Extended<uint64_t>{head, tail}, noise_lane<uint64_t>(word), rounding.constants);
  });
}

class Element {
 public:
  QFAST_DEVICE Element(const MatmulArguments& job, int64_t index)
      : job_(job), index_(index), start_(job.matrices.start(index)) {}

  QFAST_DEVICE int vectors() const { return 1; }

  QFAST_DEVICE void load(int64_t k, uint64_t* a, uint64_t* b) const {
    *a = start_.a[k], *b = start_.b[k * job_.matrices.columns];
  }

  template <class Step>
  QFAST_DEVICE bool visit(int64_t k, Step step) const {
    step(0, start_.a[k], start_.b[k * job_.matrices.columns]);
    return true;
  }

  QFAST_DEVICE void draw(int64_t number) {
    const uint64_t index = static_cast<uint64_t>(number) * job_.matrices.count() + index_;
    word_ = word_at(job_.key ? *job_.key : job_.matrices.key, index);
  }

  QFAST_DEVICE void round(uint64_t* x, const Rounding<uint64_t>& rounding,
                          const TableLayout& table) const {
    *x = table.exists() ? in_table(*x, word_, rounding, table, job_.matrices.tables)
                        : round_by_slow_path(*x, word_, rounding);
  }

  QFAST_DEVICE void collapse(uint64_t* head, const uint64_t* tail,
                             const Rounding<uint64_t>& rounding) const {
    *head = collapsed(*head, *tail, word_, rounding);
  }

 private:
  const MatmulArguments& job_;
  const int64_t index_;
  const Matrices::Start start_;
  uint32_t word_ = 0;
};

// A quire is indexed as the kernel runs, so it lives in local memory and has a kernel of its own.
template <bool exact>
__global__ __launch_bounds__(threads,
                             2) void matmul_kernel(const MatmulArguments __grid_constant__ job) {
  const int64_t index = thread_index();
  if (index >= job.matrices.count()) return;
  Element element(job, index);
  Summation<uint64_t, 1, Element> summation(job.summing, element);
  uint64_t total = job.matrices.totals[index];
  if constexpr (exact) {
    Quire quire;
    summation.exactly(job.matrices.length, &total, &quire);
  } else {
    summation.stepwise(job.matrices.length, &total);
  }
  job.matrices.totals[index] = total;
}

// A unit reads its operands from memory as it needs them.
class UnitElement {
 public:
  QFAST_DEVICE UnitElement(const MatmulArguments& job, int64_t index)
      : unit_(job.summing.unit),
        columns_(job.matrices.columns),
        start_(job.matrices.start(index)),
        scales_(job.matrices.scales(index, unit_.scale_block)) {}

  QFAST_DEVICE int vectors() const { return 1; }

  template <class Model>
  QFAST_DEVICE void add_block(const Block& block, uint64_t* sum) const {
    *sum = Model::add_block(unit_, Rows<uint64_t, 1>{{*sum}}, Terms<Model>{*this, block}).at[0];
  }

  QFAST_DEVICE void round(uint64_t* x, const Rounding<uint64_t>& rounding) const {
    *x = round_by_slow_path(*x, 0, rounding);
  }

 private:
  template <class Model>
  struct Terms {
    QFAST_DEVICE Operand<uint64_t> a(int t, int) const {
      return at(t, of.start_.a, of.scales_.a, 1, of.unit_.lowest_a);
    }
    QFAST_DEVICE Operand<uint64_t> b(int t) const {
      return at(t, of.start_.b, of.scales_.b, of.columns_, of.unit_.lowest_b);
    }

    QFAST_DEVICE Operand<uint64_t> at(int t, const uint64_t* values, const uint64_t* scales,
                                      int64_t stride, uint64_t lowest) const {
      const int64_t k = block.index(t);
      if (k >= block.end) return {};
      uint64_t scale = Binary64::one;
      if (Model::takes_scales && scales) {
        // A sum has 2^29 products at most, and Python caps the block at that.
        const auto number = static_cast<uint32_t>(k) / static_cast<uint32_t>(of.unit_.scale_block);
        scale = scales[number * stride];
      }
      return Model::operand(values[k * stride], scale, lowest);
    }

    const UnitElement& of;
    Block block;
  };

  const Unit& unit_;
  const int64_t columns_;
  const Matrices::Start start_;
  const Matrices::Scales scales_;
};

__global__ __launch_bounds__(threads,
                             2) void unit_kernel(const MatmulArguments __grid_constant__ job) {
  const int64_t index = thread_index();
  if (index >= job.matrices.count()) return;
  UnitElement element(job, index);
  uint64_t total = job.matrices.totals[index];
  UnitSummation<uint64_t, 1, UnitElement>(job.summing, element).sum(job.matrices.length, &total);
  job.matrices.totals[index] = total;
}

}  // namespace

void matmul(const Summing& summing, const Matrices& matrices, const uint64_t* key,
            cudaStream_t stream) {
  if (suits_tensor_core_tiles(summing, matrices))
    return multiply_in_tiles(summing, matrices, stream);
  const auto accumulator_kernel = summing.exact ? matmul_kernel<true> : matmul_kernel<false>;
  launch(summing.unit.exists() ? unit_kernel : accumulator_kernel, matrices.count(),
         MatmulArguments{summing, matrices, key}, stream);
}

}  // namespace qfast::gpu
