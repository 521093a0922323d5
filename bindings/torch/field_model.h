// The arguments that describe a field. Every operator on one takes them, by name.
#pragma once

#include "layouts.h"
#include "raygrid/field.h"

namespace raygrid::binding {

constexpr ScalarType kFloat = ScalarType::Float;

// `size` is the name of one of kFieldSizes.
#define RAYGRID_FIELD_ARGUMENTS                                                         \
  "str size, Tensor weights, Tensor table, Tensor? half_table, " RAYGRID_GRID_ARGUMENTS \
  ", " RAYGRID_OCCUPANCY_ARGUMENTS ", float step, float cone, float near"

inline FieldModel read_field(Call& call) {
  const auto* size = std::ranges::find(kFieldSizes, call.text("size"), &FieldSize::name);
  expect(size != kFieldSizes.end(), "size names none of the built sizes");
  const FieldConfig& config = size->config;
  const View table = call.input("table", {kFloat}, {kAny, config.features});
  const OccupancyLayout occupancy = read_occupancy(call);
  const FieldModel model{
      config,
      read_grid(call),
      occupancy,
      {call.float32("step"), call.float32("cone")},
      call.float32("near"),
      read_bricks(call, occupancy),
      call.input("weights", {kFloat}, {config.weight_count()}).data<float>(),
      table.data<float>(),
      table.size(0),
      call.input("half_table", {ScalarType::Half}, {table.size(0), config.features}).data<void>()};
  validate(model);
  return model;
}

}  // namespace raygrid::binding
