#pragma once

#include "comm.hpp"

namespace binding {

/// What windows, channels and groups share: a handle that any thread may close.
class AnyCommPart {
 public:
  /// Keeps the handle from being destroyed. It must not span any Python code, which might close it.
  class Pin {
   public:
    explicit Pin(AnyCommPart& part) : part_(part) {
      part.comm_.require_open();
      if (part.handle_ == nullptr) {
        refuse(std::string("the ") + part.noun_ + " is closed");
      }
      ++part.users_;
    }
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    ~Pin() { --part_.users_; }

   private:
    AnyCommPart& part_;
  };

  AnyCommPart(const AnyCommPart&) = delete;
  AnyCommPart& operator=(const AnyCommPart&) = delete;

  [[nodiscard]] Comm& comm() const { return comm_; }

 protected:
  AnyCommPart(Comm& comm, void* handle, const char* noun)
      : comm_(comm), handle_(handle), noun_(noun) {}
  ~AnyCommPart() = default;

  Comm& comm_;
  void* handle_;
  const char* noun_;
  int users_ = 0;
};

/// Owns the handle of a window, a channel or a group, which its comm outlives.
template <class Handle, void (*kDestroy)(Handle*)>
class CommPart : public AnyCommPart {
 public:
  /// A Pin that gives the handle.
  struct Use : Pin {
    explicit Use(CommPart& part) : Pin(part), handle(static_cast<Handle*>(part.handle_)) {}

    Handle* handle;
  };

  /// `memory` is kept alive for as long as the library may touch it.
  CommPart(Comm& comm, Handle* handle, const char* noun, nb::object memory)
      : AnyCommPart(comm, handle, noun),
        comm_object_(nb::find(&comm)),
        memory_(std::move(memory)) {}
  CommPart(const CommPart&) = delete;
  CommPart& operator=(const CommPart&) = delete;
  ~CommPart() { close(); }

  void close() {
    auto* const handle = static_cast<Handle*>(std::exchange(handle_, nullptr));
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
  nb::object comm_object_;
  nb::object memory_;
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
