// Address space that the process holds back, so that running out of memory never interrupts bookkeeping.
//
// A `new` that would fail takes from the reserve instead, and new work is refused while the reserve is low.
// So what has begun can always be ended and reported. Its pages are never touched, and cost no memory.
#pragma once

namespace kvflow::reserve {

// Set while the thread holds an engine's lock. The last of the reserve is for such threads alone.
inline thread_local bool bookkeeping = false;

// Refills it, and throws if it stays low. Called wherever new work can still be refused.
void check();

// Gives a piece back to the system, for an allocation that must not fail. False if there is none.
bool spend();

// The C library allocates a thread's own variables at their first use, and aborts if it cannot.
void prepare_thread();

}  // namespace kvflow::reserve
