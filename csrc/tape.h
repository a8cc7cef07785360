// Stage calls recorded once and then replayed on other memory, with no Python between them.
// kernels/cpu/tape.py makes the recordings.
#pragma once

#include <functional>

#include "casters.h"

namespace unitfast {

// visit(pointer) for each pointer in a stage's argument.
template <class Argument, class F>
void for_pointers(Argument& argument, F& visit);

template <class T, int Rank, class F>
void for_pointers(View<T, Rank>& view, F& visit) {
  visit(view.data);
}
template <class T, class F>
void for_pointers(Planes<T>& planes, F& visit) {
  planes.bytes ? visit(planes.bytes) : visit(planes.values.data);
}
template <class Item, class F>
void for_pointers(std::optional<Item>& maybe, F& visit) {
  if (maybe) for_pointers(*maybe, visit);
}
template <class Item, class F>
void for_pointers(std::vector<Item>& items, F& visit) {
  for (Item& item : items) for_pointers(item, visit);
}
template <class... Items, class F>
void for_pointers(std::tuple<Items...>& items, F& visit) {
  std::apply([&](auto&... item) { (for_pointers(item, visit), ...); }, items);
}
template <class Argument, class F>
void for_pointers(Argument& argument, F& visit) {
  if constexpr (!std::is_arithmetic_v<Argument>) {
    auto parts = fields(argument);
    for_pointers(parts, visit);
  }
}

template <class T>
class Tape {
 public:
  using Addresses = std::vector<std::uintptr_t>;

  // Takes a stage's arguments with stand-ins for the tensors, and returns the slots that they name.
  template <class... Arguments>
  std::vector<size_t> add(void (*stage)(int, Arguments...), const py::args& given) {
    const StandIns allowed;
    auto recorded = given.cast<std::tuple<Arguments...>>();
    std::vector<size_t> slots;
    auto note = [&](auto* pointer) { slots.push_back(slot_of(pointer)); };
    for_pointers(recorded, note);
    steps_.push_back([=](int threads, const Addresses& addresses) {
      auto arguments = recorded;
      auto place = [&](auto*& pointer) {
        const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(pointer) % kSlotBytes;
        pointer = reinterpret_cast<std::decay_t<decltype(pointer)>>(addresses.at(slot_of(pointer)) + offset);
      };
      for_pointers(arguments, place);
      std::apply([&](auto&... argument) { stage(threads, std::move(argument)...); }, arguments);
    });
    return slots;
  }

  void replay(int threads, const Addresses& addresses) const {
    for (const auto& step : steps_) step(threads, addresses);
  }

 private:
  static size_t slot_of(const void* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer) / kSlotBytes - 1;
  }

  std::vector<std::function<void(int, const Addresses&)>> steps_;
};

}  // namespace unitfast
