# Which cards the machine has, and which architectures to compile for them. Run with `cmake -P`, it
# prints the cards that raygrid supports.

cmake_policy(VERSION 3.18...3.25)
set(RAYGRID_OLDEST_CARD 75)

function(raygrid_ask_nvidia_smi answer field)
  execute_process(COMMAND nvidia-smi --query-gpu=${field} --format=csv,noheader
                  OUTPUT_VARIABLE text RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    set(text "")
  endif()
  set(${answer} "${text}" PARENT_SCOPE)
endfunction()

# The supported cards that are present, as in "86;90".
function(raygrid_find_cards result)
  raygrid_ask_nvidia_smi(text compute_cap)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${text}")
  string(REPLACE "." "" capabilities "${capabilities}")
  set(cards "")
  foreach(card IN LISTS capabilities)
    if(card GREATER_EQUAL RAYGRID_OLDEST_CARD)
      list(APPEND cards ${card})
    endif()
  endforeach()
  set(${result} "${cards}" PARENT_SCOPE)
endfunction()

# The architectures that this nvcc compiles for, in rising order.
function(raygrid_known_architectures result nvcc)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE text ERROR_QUIET)
  string(REGEX MATCHALL "sm_[0-9]+" codes "${text}")
  string(REPLACE "sm_" "" codes "${codes}")
  list(SORT codes COMPARE NATURAL)
  set(${result} "${codes}" PARENT_SCOPE)
endfunction()

# A value for CMAKE_CUDA_ARCHITECTURES, in which "90" is machine code and PTX, "90-real" only machine
# code, and "90-virtual" only PTX. Machine code for x.y runs on x.z where z >= y.
function(raygrid_choose_architectures result nvcc)
  raygrid_known_architectures(known "${nvcc}")
  raygrid_find_cards(cards)
  set(chosen "")
  foreach(card IN LISTS cards)
    set(nearest ${RAYGRID_OLDEST_CARD})
    foreach(code IN LISTS known)
      if(code LESS_EQUAL card)
        set(nearest ${code})
      endif()
    endforeach()
    math(EXPR generations "${card} / 10 - ${nearest} / 10")
    if(generations GREATER 0)
      # The card is newer than the compiler, and so is its driver, which therefore loads the PTX.
      string(APPEND nearest -virtual)
    endif()
    list(APPEND chosen ${nearest})
  endforeach()

  if(NOT chosen)
    # A driver loads no PTX from a toolkit newer than itself, so every RTX card gets machine code.
    set(chosen 75-real 80-real 90)
    if(known MATCHES "(^|;)120(;|$)")
      list(APPEND chosen 120-real)
    endif()
  endif()
  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE STREQUAL CMAKE_CURRENT_LIST_FILE)
  raygrid_find_cards(cards)
  execute_process(COMMAND "${CMAKE_COMMAND}" -E echo ${cards})
endif()
