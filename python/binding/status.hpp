// Every receive makes a status, and an instance of a nanobind class would cost a tenth of a small
// message's time. So this one type is written against Python's C interface.
#pragma once

#include <warpline/warpline.h>

#include "gil.hpp"

namespace binding {

/// How an operation ended.
struct Status {
  wpl_completion completion;
};

/// Null if there is no memory.
PyObject* make_status(const Status& status) noexcept;

}  // namespace binding

template <>
struct nanobind::detail::type_caster<binding::Status> {
  NB_TYPE_CASTER(binding::Status, const_name("warpline.Status"))

  static handle from_cpp(const binding::Status& status, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return binding::make_status(status);
  }
};
