// Turns torch tensors, and the tuples of kernels/stages.py, into the kernels' structs. It reads
// only their Python attributes, so the extension needs no libtorch and survives its upgrades.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/tail_backward.h"
#include "cpu/yuv.h"

namespace unitfast {

namespace py = pybind11;

template <class T>
constexpr const char* kDtypeName = std::is_same_v<T, float>    ? "float32"
                                   : std::is_same_v<T, double> ? "float64"
                                   : std::is_same_v<T, Index>  ? "int64"
                                                               : "uint8";

// Made once: looking an attribute up by a fresh string costs more than a small stage.
template <class T>
struct TensorAccess {
  static py::object name(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }
  py::object expected = py::module_::import("torch").attr(kDtypeName<T>);
  py::object dtype = name("dtype"), is_cpu = name("is_cpu"), shape = name("shape"), stride = name("stride"),
             data_ptr = name("data_ptr"), storage_offset = name("storage_offset");
};

// While one lives, this thread reads stand-ins for tensors. The address of one is its storage
// offset: a slot, counted from 1, and a place in that slot.
constexpr std::uintptr_t kSlotBytes = std::uintptr_t{1} << 44;
struct StandIns {
  static inline thread_local bool expected = false;
  StandIns() { expected = true; }
  ~StandIns() { expected = false; }
};

// No pointer is taken unless device, dtype and rank are right.
template <class T, int Rank>
bool read_tensor(py::handle tensor, View<T, Rank>& view) {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<TensorAccess<T>> storage;
  const TensorAccess<T>& access =
      storage.call_once_and_store_result([] { return TensorAccess<T>{}; }).get_stored();
  const auto get = [&](py::handle name) -> py::object { return tensor.attr(name); };
  if (tensor.is_none() || !access.expected.is(get(access.dtype))) return false;
  if (!StandIns::expected && get(access.is_cpu).ptr() != Py_True) return false;
  const py::tuple size = get(access.shape), stride = get(access.stride)();
  if (size.size() != Rank) return false;
  for (int axis = 0; axis < Rank; ++axis) {
    view.size[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(size.ptr(), axis));
    view.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), axis));
  }
  if (StandIns::expected) {
    const std::uintptr_t address = PyLong_AsLongLong(get(access.storage_offset)().ptr()) * sizeof(T);
    view.data = reinterpret_cast<T*>(address);
    return address >= kSlotBytes;
  }
  view.data = static_cast<T*>(PyLong_AsVoidPtr(get(access.data_ptr)().ptr()));
  return true;
}

template <class T>
auto fields(Activation<T>& x) {
  return std::tie(x.raw, x.stats, x.gamma, x.beta, x.relu);
}
template <class T>
auto fields(Gradient<T>& x) {
  return std::tie(x.of, x.upstream, x.correction, x.dgamma, x.dbeta);
}
template <class T>
auto fields(Scene<T>& x) {
  return std::tie(x.image, x.light, x.alpha, x.t_min, x.bars, x.grade);
}
template <class T>
auto fields(Cotangents<T>& x) {
  return std::tie(x.enhanced, x.transmission, x.losses);
}
inline auto fields(Yuv& x) { return std::tie(x.luma, x.blue, x.red); }

}  // namespace unitfast

namespace pybind11::detail {

template <class T, int Rank>
struct type_caster<unitfast::View<T, Rank>> {
  using View = unitfast::View<T, Rank>;
  PYBIND11_TYPE_CASTER(View, const_name("Tensor"));
  bool load(handle source, bool) { return unitfast::read_tensor(source, value); }
};

template <class T>
struct type_caster<unitfast::Planes<T>> {
  PYBIND11_TYPE_CASTER(unitfast::Planes<T>, const_name("Tensor"));
  bool load(handle source, bool) {
    value.bytes = nullptr;
    if (unitfast::read_tensor(source, value.values)) return true;
    unitfast::View<std::uint8_t, 4> bytes;
    if (!unitfast::read_tensor(source, bytes)) return false;
    value = {{nullptr, bytes.size, bytes.stride}, bytes.data};
    return true;
  }
};

// A struct with `fields` comes from a tuple of them, in order.
template <class Struct>
struct type_caster<Struct, std::void_t<decltype(unitfast::fields(std::declval<Struct&>()))>> {
  PYBIND11_TYPE_CASTER(Struct, const_name("tuple"));
  bool load(handle source, bool convert) {
    if (!isinstance<tuple>(source)) return false;
    const auto items = reinterpret_borrow<tuple>(source);
    size_t index = 0;
    const auto load_field = [&](auto& field) {
      make_caster<decltype(field)> caster;
      if (!caster.load(items[index++], convert)) return false;
      field = cast_op<decltype(field)>(caster);
      return true;
    };
    return std::apply([&](auto&... field) { return (load_field(field) && ...); }, unitfast::fields(value));
  }
};

}  // namespace pybind11::detail
