// The CPU stages for one instruction set. Each set is a Python module of its own, so the
// linker can never mix one's inline code into another.
#include "cpu/depthwise.h"
#include "cpu/depthwise_conv.h"
#include "cpu/head.h"
#include "cpu/image_stem.h"
#include "cpu/pointwise.h"
#include "cpu/predictor.h"
#include "cpu/residual.h"
#include "cpu/stem.h"
#include "tape.h"

namespace unitfast {

// Overloads for float and double; the tensors' dtype picks one.
template <class T>
void bind_stages(py::module_& module, const char* tape_name) {
  py::class_<Tape<T>> tape(module, tape_name, py::module_local());
  tape.def(py::init()).def("replay", &Tape<T>::replay, py::call_guard<py::gil_scoped_release>());
  const auto bind = [&](const char* name, auto stage) {
    module.def(name, stage, py::call_guard<py::gil_scoped_release>());
    tape.def(name, [stage](Tape<T>& self, const py::args& arguments) { return self.add(stage, arguments); });
  };
  bind("background", background<T>);
  bind("background_backward", background_backward<T>);
  bind("image_stem", image_stem<T>);
  bind("image_stem_backward", image_stem_backward<T>);
  bind("stem", stem<T>);
  bind("stem_backward", stem_backward<T>);
  bind("pointwise", pointwise<T>);
  bind("pointwise_backward", pointwise_backward<T>);
  bind("depthwise", depthwise<T>);
  bind("depthwise_backward", depthwise_backward<T>);
  bind("residual", residual<T>);
  bind("residual_backward", residual_backward<T>);
  bind("pool", pool<T>);
  bind("predictor", predictor<T>);
  bind("predictor_backward", predictor_backward<T>);
  bind("head", head<T>);
  bind("head_backward", head_backward<T>);
  bind("tail", tail<T>);
  bind("tail_backward", tail_backward<T>);
  bind("sum_samples", sum_samples<T>);
  bind("depthwise_conv", depthwise_conv<T>);
  bind("depthwise_conv_backward", depthwise_conv_backward<T>);
  bind("inversion", inversion<T>);
  bind("inversion_backward", inversion_backward<T>);
  bind("losses", losses<T>);
  bind("losses_backward", losses_backward<T>);
}

// What this processor can run, best first. Ask the baseline module: it loads anywhere.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    sets.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
}

}  // namespace unitfast

PYBIND11_MODULE(UNITFAST_MODULE, module) {
  unitfast::bind_stages<float>(module, "FloatTape");
  unitfast::bind_stages<double>(module, "DoubleTape");
  module.def("instruction_sets", unitfast::instruction_sets);
  module.attr("slot_bytes") = unitfast::kSlotBytes;
  module.attr("vector_bytes") = unitfast::kVectorBytes;
}
