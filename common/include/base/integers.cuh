// The integer types of <stdint.h>, which NVRTC lacks. They agree with those in NVIDIA's headers.

#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;
