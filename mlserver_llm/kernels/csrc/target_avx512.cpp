// The library for CPUs with AVX-512 and VNNI.
#define LLM_AVX512
#include "exports.h"
