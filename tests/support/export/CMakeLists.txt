# A project in C alone, as far as it knows, until it has found gemmery.
cmake_minimum_required(VERSION 3.16...3.31)
project(clients LANGUAGES C)
find_package(gemmery REQUIRED)
find_package(gemmery REQUIRED)

add_executable(c_client client.c)
target_compile_options(c_client PRIVATE -std=c99 -pedantic -Wall -Wextra -Werror)
target_link_libraries(c_client gemmery::gemmery)

add_executable(client client.cpp)
target_link_libraries(client gemmery::gemmery ${CMAKE_DL_LIBS} pthread)
