// Structs that live in tensors. Python asks for their members by name, and so knows no offsets.
#pragma once

#include <cstddef>
#include <type_traits>

#include "runtime.h"

namespace raygrid::binding {

struct Member {
  const char* name;
  const char* dtype;
  size_t offset;
  size_t length;  // Zero for a scalar.
};

template <class Type>
Member member(const char* name, size_t offset) {
  using Scalar = std::remove_extent_t<Type>;
  static_assert(std::is_same_v<Scalar, float> || std::is_same_v<Scalar, int32_t> ||
                std::is_same_v<Scalar, int64_t>);
  const char* integer = sizeof(Scalar) == 4 ? "int32" : "int64";
  return {name, std::is_same_v<Scalar, float> ? "float32" : integer, offset, std::extent_v<Type>};
}

// For the list that follows RAYGRID_DESCRIBE.
#define RAYGRID_MEMBER(name) member<decltype(Described::name)>(#name, offsetof(Described, name))

// Makes a struct known to raygrid._core.structs.
#define RAYGRID_DESCRIBE(Struct, ...)                        \
  const bool kDescribed##Struct = [] {                       \
    using Described = Struct;                                \
    describe_struct(#Struct, sizeof(Struct), {__VA_ARGS__}); \
    return true;                                             \
  }()

void describe_struct(const char* name, size_t size, std::initializer_list<Member> members);

// An array of structs travels as bytes [count, size].
template <class Struct>
View mutated_structs(Call& call, std::string_view name, int64_t count = 1) {
  return call.mutated(name, {ScalarType::Byte}, {count, sizeof(Struct)});
}

template <class Struct>
const Struct* input_structs(Call& call, std::string_view name, int64_t count = 1) {
  return call.input(name, {ScalarType::Byte}, {count, sizeof(Struct)}).template data<Struct>();
}

}  // namespace raygrid::binding
