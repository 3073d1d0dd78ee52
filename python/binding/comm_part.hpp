#pragma once

#include "comm.hpp"

namespace binding {

/// Owns a window's or a channel's handle, which any thread may close, and which its comm outlives.
template <class Handle, void (*kDestroy)(Handle*)>
class CommPart {
 public:
  /// Keeps the handle from being destroyed. It must not span any Python code, which might close it.
  class Use {
   public:
    explicit Use(CommPart& part) : part_(part) {
      part.comm_.require_open();
      if (part.handle_ == nullptr) {
        refuse(std::string("the ") + part.noun_ + " is closed");
      }
      handle = part.handle_;
      ++part.users_;
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { --part_.users_; }

    Handle* handle = nullptr;

   private:
    CommPart& part_;
  };

  /// `memory` is kept alive for as long as the library may touch it.
  CommPart(Comm& comm, Handle* handle, const char* noun, nb::object memory)
      : comm_(comm),
        comm_object_(nb::find(&comm)),
        memory_(std::move(memory)),
        handle_(handle),
        noun_(noun) {}
  CommPart(const CommPart&) = delete;
  CommPart& operator=(const CommPart&) = delete;
  ~CommPart() { close(); }

  [[nodiscard]] Comm& comm() const { return comm_; }

  void close() {
    Handle* const handle = std::exchange(handle_, nullptr);
    if (handle == nullptr) {
      return;
    }
    while (users_ != 0 && comm_.is_open()) {
      nap();
    }
    if (comm_.is_open()) {
      comm_.call([&] {
        kDestroy(handle);
        return WPL_OK;
      });
    }
    if (!comm_.is_open()) {
      comm_.keep_until_closed(std::move(memory_));
    }
    memory_.reset();
  }

 private:
  Comm& comm_;
  nb::object comm_object_;
  nb::object memory_;
  Handle* handle_;
  const char* noun_;
  int users_ = 0;
};

/// Binds close(), and its use as a context manager.
template <class Part>
void bind_closing(nb::class_<Part>& part, const char* doc) {
  part.def(
          "close", [](Part& self) { self.close(); }, doc)
      .def("__enter__", [](nb::handle_t<Part> self) { return nb::borrow(self); })
      .def("__exit__", [](Part& self, const nb::args& /*exception*/) { self.close(); });
}

}  // namespace binding
