// The part of NVRTC that edgekit calls. It compiles with the C++ compiler, and gives the library's path as the cubin.
// TWIN_COMPILER is the command, TWIN_FOLDER keeps the results, and the twin's ptx.cuh replaces the real one.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <string>

namespace {

constexpr int SUCCESS = 0, COMPILATION_ERROR = 6;
constexpr int ARCHITECTURES[] = {75, 80, 86, 87, 89, 90, 110, 120, 121};

struct Program {
  std::map<std::string, std::string> files;
  std::string log, library;
};

// So that a change to one header leaves the libraries that do not use it.
void add_with_includes(const Program& program, const std::string& file, std::string& sources) {
  const std::string& text = program.files.at(file);
  sources += text;
  for (auto& [name, _] : program.files)
    if (text.find("#include \"" + name + '"') != text.npos) add_with_includes(program, name, sources);
}

int give_size(const std::string& text, size_t* size) { return *size = text.size() + 1, SUCCESS; }
int give(const std::string& text, char* into) { return strcpy(into, text.c_str()), SUCCESS; }

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = atoi(getenv("TWIN_NVRTC")), *minor = 999, SUCCESS; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), SUCCESS; }
int nvrtcGetSupportedArchs(int* into) { return memcpy(into, ARCHITECTURES, sizeof ARCHITECTURES), SUCCESS; }
int nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }
int nvrtcGetProgramLogSize(Program* program, size_t* size) { return give_size(program->log, size); }
int nvrtcGetProgramLog(Program* program, char* into) { return give(program->log, into); }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return give_size(program->library, size); }
int nvrtcGetCUBIN(Program* program, char* into) { return give(program->library, into); }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int count, char** headers, char** names) {
  *program = new Program{{{"kernel.cpp", source}}};
  for (int i = 0; i < count; ++i)
    if (strcmp(names[i], "ptx.cuh")) (*program)->files[names[i]] = headers[i];
  return SUCCESS;
}

int nvrtcCompileProgram(Program* program, int count, char** options) {
  namespace fs = std::filesystem;
  std::string command = getenv("TWIN_COMPILER"), sources;
  for (int i = 0; i < count; ++i)
    if (!strncmp(options[i], "-D", 2)) command += std::string(" ") + options[i];
  add_with_includes(*program, "kernel.cpp", sources);
  const std::string name = std::to_string(std::hash<std::string>()(command + sources)) + ".so";
  program->library = fs::path(getenv("TWIN_FOLDER")) / name;
  if (fs::exists(program->library)) return SUCCESS;

  const fs::path folder = program->library + "." + std::to_string(getpid());
  fs::create_directory(folder);
  for (auto& [name, text] : program->files) std::ofstream(folder / name) << text;
  const bool failed = system(("cd '" + folder.string() + "' && " + command + " kernel.cpp -o kernel.so 2>log").c_str());
  std::ifstream log(folder / "log");
  program->log.assign(std::istreambuf_iterator<char>(log), {});
  if (!failed) fs::rename(folder / "kernel.so", program->library);
  fs::remove_all(folder);
  return failed ? COMPILATION_ERROR : SUCCESS;
}

}  // extern "C"
