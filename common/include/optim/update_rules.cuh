// The optimizers' rules. Each takes one element's gradient g, brings that element's states up to
// date, and gives the direction in which to move it. None knows how its states are stored.

#pragma once

constexpr int kMostStates = 3;
using States = float[kMostStates];

// What the host works out for a step, from the optimizer's options and the step's number.
struct Numbers {
  float keep[kMostStates], take[kMostStates];  // state k becomes keep[k] * itself + take[k] * news
  float unbias_mean, unbias_root;              // for averages that began at 0
  float eps;
  float extra;       // the weight of a second term, in the rules that have one
  float rate;        // of learning
  float sign;        // -1 to climb, and not descend
  float decay;       // coupled weight decay: this much of the parameter is added to its gradient
  float shrink;      // decoupled weight decay: the parameter is multiplied by this
  float skip_zeros;  // unless 0, a gradient of 0 changes nothing

  __device__ float blend(States& states, int k, float news) const {
    return states[k] = keep[k] * states[k] + take[k] * news;
  }

  // x / (sqrt(squares) + eps) by the hardware's approximations, which are good to 2 ulp each.
  __device__ float over_root(float x, float squares) const {
    float root;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(squares));
    return __fdividef(x, root * unbias_root + eps);
  }
};

// In each rule, kSquares is the number of the state that holds squares, and so is never negative.
struct Adam {
  static constexpr int kStates = 2, kSquares = 1;

  __device__ static float direction(float g, States& states, const Numbers& numbers) {
    const float m = numbers.blend(states, 0, g), v = numbers.blend(states, 1, g * g);
    return numbers.over_root(m * numbers.unbias_mean, v);
  }
};

// Adam, with a second average of the gradients that remembers far longer.
struct AdEMAMix {
  static constexpr int kStates = 3, kSquares = 1;

  __device__ static float direction(float g, States& states, const Numbers& numbers) {
    const float m = numbers.blend(states, 0, g), v = numbers.blend(states, 1, g * g);
    const float slow = numbers.blend(states, 2, g);
    return numbers.over_root(m * numbers.unbias_mean + numbers.extra * slow, v);
  }
};

// With keep = take = 1 the average is a sum, and this is Adagrad.
struct RmsProp {
  static constexpr int kStates = 1, kSquares = 0;

  __device__ static float direction(float g, States& states, const Numbers& numbers) {
    return numbers.over_root(g, numbers.blend(states, 0, g * g));
  }
};

struct RmsPropMomentum {
  static constexpr int kStates = 2, kSquares = 0;

  __device__ static float direction(float g, States& states, const Numbers& numbers) {
    return numbers.blend(states, 1, RmsProp::direction(g, states, numbers));
  }
};

struct Descent {
  static constexpr int kStates = 0, kSquares = -1;

  __device__ static float direction(float g, States&, const Numbers&) { return g; }
};

// Nesterov's variant, which has an `extra`, looks one step ahead.
struct Momentum {
  static constexpr int kStates = 1, kSquares = -1;

  __device__ static float direction(float g, States& states, const Numbers& numbers) {
    const float m = numbers.blend(states, 0, g);
    return numbers.extra == 0.0f ? m : g + numbers.extra * m;
  }
};

// Only a sign, so every element moves equally far.
struct Lion {
  static constexpr int kStates = 1, kSquares = -1;

  __device__ static float direction(float g, States& states, const Numbers& numbers) {
    const float mixed = g + numbers.extra * (states[0] - g);
    numbers.blend(states, 0, g);
    return fabsf(mixed) > 0.0f ? copysignf(1.0f, mixed) : mixed;  // 0 and NaN stay as they are
  }
};
