// Marks a function of the C interface.
#pragma once

#define OBSRT_EXPORT extern "C" __attribute__((visibility("default")))
