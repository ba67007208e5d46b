#pragma once

#include "runtime/memory.h"
