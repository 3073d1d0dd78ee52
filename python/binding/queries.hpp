#pragma once

#include "comm.hpp"

namespace binding {

/// Gives a warpline.PathInfo.
nb::object to_python(const wpl_path_info& info);

}  // namespace binding
