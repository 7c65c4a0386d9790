// Included before every source. The mangled name of an instance of asyncuda_probe spells out a
// kernel's parameters, one number each, so the compiler's own view of them is what gets checked.
// signature.py decodes the numbers. Every name is prefixed, to stay clear of users' macros.

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

typedef unsigned long long asyncuda_code;

// It can initialize a member of either type, and no other. Braces may be left out, so a list of
// these reaches into nested structs and arrays.
template <class asyncuda_A, class asyncuda_B = asyncuda_A>
struct asyncuda_only {
  __device__ static void asyncuda_takes(asyncuda_A*, int);
  __device__ static void asyncuda_takes(asyncuda_B*, ...);
  template <class asyncuda_T, class = decltype(asyncuda_takes((asyncuda_T*)0, 0))>
  __device__ operator asyncuda_T() const;
};
struct asyncuda_union {
  template <class asyncuda_T, class = char[__is_union(asyncuda_T) ? 1 : -1]>
  __device__ operator asyncuda_T() const;
};
struct asyncuda_any {
  template <class asyncuda_T>
  __device__ operator asyncuda_T() const;
};

// The items are arguments, since NVRTC 12 gives wrong answers if their types are spelled out.
template <class asyncuda_T, class... asyncuda_Items>
__device__ auto asyncuda_fits(int, asyncuda_Items... asyncuda_items)
    -> decltype(asyncuda_T{asyncuda_items...}, 'y');
template <class, class... asyncuda_Items>
__device__ int asyncuda_fits(long, asyncuda_Items...);
#define ASYNCUDA_FITS(asyncuda_next) \
  (sizeof(asyncuda_fits<asyncuda_T>(0, asyncuda_Items()..., asyncuda_next())) == 1)

// Whether every member of a struct takes such an item. It adds one at a time, and gives up at 32,
// or at a union, whose other members a list cannot reach.
template <bool asyncuda_goes_on, class asyncuda_T, class asyncuda_Item, class... asyncuda_Items>
struct asyncuda_all {
  typedef asyncuda_all<ASYNCUDA_FITS(asyncuda_Item) && !ASYNCUDA_FITS(asyncuda_union) &&
                           sizeof...(asyncuda_Items) != 32,
                       asyncuda_T, asyncuda_Item, asyncuda_Item, asyncuda_Items...>
      asyncuda_longer;
  static const bool asyncuda_value =
      ASYNCUDA_FITS(asyncuda_Item) ? asyncuda_longer::asyncuda_value
                                   : sizeof...(asyncuda_Items) && !ASYNCUDA_FITS(asyncuda_any);
};
template <class asyncuda_T, class asyncuda_Item, class... asyncuda_Items>
struct asyncuda_all<false, asyncuda_T, asyncuda_Item, asyncuda_Items...> {
  static const bool asyncuda_value = false;
};
#define ASYNCUDA_ALL(...)                                                        \
  asyncuda_all<__is_aggregate(asyncuda_T) && __is_class(asyncuda_T), asyncuda_T, \
               asyncuda_only<__VA_ARGS__>>::asyncuda_value

// The kind's letter in the low byte, and above it how many elements of that kind the type holds.
// A struct's letter says what its members are.
template <class asyncuda_T, bool = __is_enum(asyncuda_T)>
struct asyncuda_kind {
  static const asyncuda_code asyncuda_value = (ASYNCUDA_ALL(float)           ? 'F'
                                               : ASYNCUDA_ALL(double)        ? 'D'
                                               : ASYNCUDA_ALL(int, unsigned) ? 'I'
                                                                             : 'V') |
                                              1 << 8;
};
template <class asyncuda_T>
struct asyncuda_kind<asyncuda_T, true> : asyncuda_kind<__underlying_type(asyncuda_T)> {};
template <class asyncuda_T>
struct asyncuda_kind<asyncuda_T*, false> {
  static const asyncuda_code asyncuda_value = 'p' | 1 << 8;
};

#define ASYNCUDA_KIND(asyncuda_type, asyncuda_letter, asyncuda_lanes)                  \
  template <>                                                                          \
  struct asyncuda_kind<asyncuda_type, false> {                                         \
    static const asyncuda_code asyncuda_value = asyncuda_letter | asyncuda_lanes << 8; \
  };
#define ASYNCUDA_KINDS(asyncuda_type, asyncuda_vector, asyncuda_letter) \
  ASYNCUDA_KIND(asyncuda_type, asyncuda_letter, 1)                      \
  ASYNCUDA_KIND(asyncuda_vector##2, asyncuda_letter, 2)                 \
  ASYNCUDA_KIND(asyncuda_vector##3, asyncuda_letter, 3)
ASYNCUDA_KINDS(signed char, char, 'i')
ASYNCUDA_KINDS(short, short, 'i')
ASYNCUDA_KINDS(int, int, 'i')
ASYNCUDA_KINDS(long, long, 'i')
ASYNCUDA_KINDS(long long, longlong, 'i')
ASYNCUDA_KINDS(unsigned char, uchar, 'u')
ASYNCUDA_KINDS(unsigned short, ushort, 'u')
ASYNCUDA_KINDS(unsigned int, uint, 'u')
ASYNCUDA_KINDS(unsigned long, ulong, 'u')
ASYNCUDA_KINDS(unsigned long long, ulonglong, 'u')
ASYNCUDA_KINDS(float, float, 'f')
ASYNCUDA_KINDS(double, double, 'f')
ASYNCUDA_KIND(char4, 'i', 4)
ASYNCUDA_KIND(short4, 'i', 4)
ASYNCUDA_KIND(int4, 'i', 4)
ASYNCUDA_KIND(uchar4, 'u', 4)
ASYNCUDA_KIND(ushort4, 'u', 4)
ASYNCUDA_KIND(uint4, 'u', 4)
ASYNCUDA_KIND(float4, 'f', 4)
ASYNCUDA_KIND(char, 'c', 1)
ASYNCUDA_KIND(bool, 'b', 1)
ASYNCUDA_KIND(__half, 'f', 1)
ASYNCUDA_KIND(__half2, 'f', 2)
ASYNCUDA_KIND(__nv_bfloat16, 'B', 1)
ASYNCUDA_KIND(__nv_bfloat162, 'B', 2)
ASYNCUDA_KIND(__nv_fp8_e4m3, '4', 1)
ASYNCUDA_KIND(__nv_fp8_e5m2, '5', 1)
#undef ASYNCUDA_FITS
#undef ASYNCUDA_ALL
#undef ASYNCUDA_KINDS
#undef ASYNCUDA_KIND

// Zero for void, and for a type that is only declared.
template <class asyncuda_T, class = char>
struct asyncuda_type {
  static const asyncuda_code asyncuda_value = 0;
};
template <class asyncuda_T>
struct asyncuda_type<asyncuda_T, decltype(char(sizeof(asyncuda_T)))> {
  static const asyncuda_code asyncuda_value = asyncuda_kind<asyncuda_T>::asyncuda_value |
                                              asyncuda_code(alignof(asyncuda_T)) << 16 |
                                              asyncuda_code(sizeof(asyncuda_T)) << 32;
};
template <>
struct asyncuda_type<void> {
  static const asyncuda_code asyncuda_value = 0;
};

// What a pointer's array must hold. Rows count as their items, with bit 14 set, and a complex
// number as two.
template <class asyncuda_T, class = char>
struct asyncuda_items : asyncuda_type<asyncuda_T> {};
template <class asyncuda_T, asyncuda_code asyncuda_count>
struct asyncuda_items<asyncuda_T[asyncuda_count]> {
  static const asyncuda_code asyncuda_value = asyncuda_items<asyncuda_T>::asyncuda_value | 1 << 14;
};
template <class asyncuda_T>
struct asyncuda_items<asyncuda_T, decltype(char(sizeof(((asyncuda_T*)0)->imag()) +
                                                sizeof(typename asyncuda_T::value_type)))> {
  typedef typename asyncuda_T::value_type asyncuda_part;
  static const asyncuda_code asyncuda_value =
      sizeof(asyncuda_T) != 2 * sizeof(asyncuda_part)
          ? asyncuda_type<asyncuda_T>::asyncuda_value
          : (asyncuda_type<asyncuda_T>::asyncuda_value & ~0xFFFull) |
                (asyncuda_kind<asyncuda_part>::asyncuda_value & 0xFF) | 2 << 8;
};

template <class asyncuda_T>
struct asyncuda_pointee : asyncuda_items<asyncuda_T> {};
template <class asyncuda_T>
struct asyncuda_pointee<volatile asyncuda_T> : asyncuda_items<asyncuda_T> {};

// Bit 12 marks a pointer, and bit 13 a pointer to const.
template <class asyncuda_T>
struct asyncuda_parameter : asyncuda_type<asyncuda_T> {};
template <class asyncuda_T>
struct asyncuda_parameter<asyncuda_T*> {
  static const asyncuda_code asyncuda_value =
      asyncuda_pointee<asyncuda_T>::asyncuda_value | 1 << 12;
};
template <class asyncuda_T>
struct asyncuda_parameter<const asyncuda_T*> {
  static const asyncuda_code asyncuda_value =
      asyncuda_pointee<asyncuda_T>::asyncuda_value | 3 << 12;
};

template <asyncuda_code...>
struct asyncuda_codes {};

template <class... asyncuda_Ts>
__device__ asyncuda_codes<asyncuda_parameter<asyncuda_Ts>::asyncuda_value...> asyncuda_describe(
    void (*)(asyncuda_Ts...));

template <class>
__global__ void asyncuda_probe() {}
