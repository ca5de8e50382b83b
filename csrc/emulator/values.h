// The types that operations compute on, and how each lies in a register.
#pragma once
#include "machine.h"

// An fp16, held as an fp32 and rounded when it is written. For +, -, * and square roots that double rounding is exact.
struct Half {
  float value;
  Half(float value) : value(value) {}
  operator float() const { return value; }
};

// A source of v_fma_mix*, which arrives as an fp32 whatever it was.
struct Mixed {
  float value;
  operator float() const { return value; }
};

template <class T>
struct Pair {
  T low, high;
};

// This lane's bit of a mask, or SCC.
struct Flag {
  bool set;
  operator bool() const { return set; }
};

template <class T>
struct WithFlag {
  T value;
  bool flag;
};

inline float half_to_float(u32 bits) { return bits_as<_Float16>(u16(bits)); }
inline u32 float_to_half(float value) { return bits_as<u16>(_Float16(value)); }

// LETTER is the type's letter in a signature (table.h).
template <class T>
struct Codec;

template <class T, class Bits, char L>
struct PlainCodec {
  static constexpr char LETTER = L;
  static T decode(Bits bits) { return bits_as<T>(bits); }
  static Bits encode(T value) { return bits_as<Bits>(value); }
};
template <> struct Codec<u16> : PlainCodec<u16, u16, 'w'> {};
template <> struct Codec<i16> : PlainCodec<i16, u16, 'w'> {};
template <> struct Codec<u32> : PlainCodec<u32, u32, 'b'> {};
template <> struct Codec<i32> : PlainCodec<i32, u32, 'b'> {};
template <> struct Codec<u64> : PlainCodec<u64, u64, 'q'> {};
template <> struct Codec<i64> : PlainCodec<i64, u64, 'Q'> {};
template <> struct Codec<float> : PlainCodec<float, u32, 'f'> {};
template <> struct Codec<Mixed> : PlainCodec<Mixed, u32, 'x'> {};

template <>
struct Codec<Half> {
  static constexpr char LETTER = 'h';
  static Half decode(u32 bits) { return half_to_float(bits); }
  static u32 encode(Half value) { return float_to_half(value); }
};

template <class T>
struct Codec<Pair<T>> {
  static constexpr char LETTER = Codec<T>::LETTER == 'h' ? 'H' : 'W';
  static Pair<T> decode(u32 bits) { return {Codec<T>::decode(u16(bits)), Codec<T>::decode(u16(bits >> 16))}; }
  static u32 encode(Pair<T> pair) { return Codec<T>::encode(pair.low) | u32(Codec<T>::encode(pair.high)) << 16; }
};

template <class T>
constexpr bool IS_WIDE = __is_same(T, u64) || __is_same(T, i64);

// The signature of `Result function(Sources...)`, where flags have the letter FLAG.
template <char FLAG, class Result, class... Sources>
class Signature {
  char text_[8] = {};
  u32 length_ = 0;

  template <class T>
  void add(T*) { text_[length_++] = Codec<T>::LETTER; }
  template <class T>
  void add(WithFlag<T>*) { add((T*)nullptr), text_[length_++] = FLAG; }
  void add(Flag*) { text_[length_++] = FLAG; }
  void add(bool*) { text_[length_++] = FLAG; }

 public:
  Signature() {
    add((Result*)nullptr);
    text_[length_++] = ':';
    (add((Sources*)nullptr), ...);
  }
  operator const char*() const { return text_; }
};

template <class T, T... Values>
struct Sequence {};
template <u32 N>
using Indices = __make_integer_seq<Sequence, u32, N>;
