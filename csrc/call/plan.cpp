#include "call/plan.h"

#include <cstring>
#include <stdexcept>

namespace qfast {

Program::Program(const char* data, size_t size) : Plan{} {
  if (size >= sizeof(Plan)) std::memcpy(static_cast<Plan*>(this), data, sizeof(Plan));
  if (size != sizeof(Plan) + array_bytes()) {
    throw std::runtime_error("qfast's compiled module is out of date: install qfast again");
  }
  arrays.assign(data + sizeof(Plan), data + size);
  table = element_table.in(arrays.data());
}

}  // namespace qfast
