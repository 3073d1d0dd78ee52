#pragma once

#include <functional>
#include <thread>

namespace wpl {

/// A thread of the library's own, which none of the application's signals reach.
[[nodiscard]] std::thread start_thread(const char* name, std::function<void()> body);

/// How many processors the calling thread may run on.
[[nodiscard]] int usable_processors() noexcept;

}  // namespace wpl
