// Load a frozen model with OpenVINO, replay its probes, and print intervals for frames.
//
//     intervals MODEL.onnx [FRAMES.rgb]
//
// FRAMES.rgb holds raw RGB frames of the model's size, as `ffmpeg -f rawvideo -pix_fmt rgb24` writes them.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include <openvino/openvino.hpp>

namespace {

template <typename T>
std::vector<T> read(std::istream& file, size_t count) {
    std::vector<T> values(count);
    if (!file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T)))
        throw std::runtime_error("the .probes file is missing or cut short");
    return values;
}

std::vector<std::string> split(const std::string& text) {
    std::vector<std::string> parts;
    std::istringstream stream(text + '\t');
    for (std::string part; std::getline(stream, part, '\t');) parts.push_back(part);
    return parts;
}

// The guarantee applies only if this machine computes what the calibrated engine did.
void replay_probes(ov::InferRequest& request, const std::filesystem::path& path, size_t factors) {
    std::ifstream file(path, std::ios::binary);
    const auto magic = read<char>(file, 16);
    const auto sizes = read<uint32_t>(file, 4);
    const size_t count = sizes[0], rows = sizes[1], columns = sizes[2], outputs = 3 * factors + 1;
    if (std::string(magic.begin(), magic.end()) != "semint-probes-1\n" || count == 0 || sizes[3] != factors)
        throw std::runtime_error("the .probes file is not this model's");
    const auto bounds = read<float>(file, count * 2 * outputs);

    ov::Tensor image = request.get_tensor("image");
    const size_t height = image.get_shape()[1], width = image.get_shape()[2];
    for (size_t probe = 0; probe < count; ++probe) {
        const auto picture = read<uint8_t>(file, rows * columns * 3);
        uint8_t* pixel = image.data<uint8_t>();
        for (size_t y = 0; y < height; ++y)
            for (size_t x = 0; x < width; ++x)
                pixel = std::copy_n(&picture.at(3 * (y * rows / height * columns + x * columns / width)), 3, pixel);
        request.infer();

        std::vector<float> found;
        for (const char* name : {"lower", "point", "upper"}) {
            const float* values = request.get_tensor(name).data<float>();
            found.insert(found.end(), values, values + factors);
        }
        found.push_back(*request.get_tensor("in_domain").data<bool>());
        const float *least = &bounds[probe * 2 * outputs], *most = least + outputs;
        for (size_t i = 0; i < outputs; ++i)
            if (!(least[i] <= found[i] && found[i] <= most[i]))
                throw std::runtime_error("probe " + std::to_string(probe) +
                                         " is not reproduced: calibrate and freeze for this machine's engine");
    }
    std::cout << count << " probes reproduced\n";
}

void print_intervals(ov::InferRequest& request, const std::vector<std::string>& names,
                     const std::vector<std::string>& units) {
    if (!*request.get_tensor("in_domain").data<bool>()) {
        std::cout << "  OUT OF DOMAIN: no guarantee applies\n";
        return;
    }
    for (size_t k = 0; k < names.size(); ++k) {
        const auto value = [&](const char* name) { return request.get_tensor(name).data<float>()[k]; };
        // An open end has reached the edge of what the model knows, and so is no bound.
        const auto mark = [&](const char* name) { return request.get_tensor(name).data<bool>()[k] ? " (open)" : ""; };
        std::cout << "  " << names[k] << ": " << value("point") << (units[k].empty() ? "" : " ") << units[k]
                  << ", from " << value("lower") << mark("lower_open") << " to " << value("upper")
                  << mark("upper_open") << '\n';
    }
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc < 2 || argc > 3) throw std::runtime_error("usage: intervals MODEL.onnx [FRAMES.rgb]");
    ov::Core core;
    const auto model = core.read_model(argv[1]);
    if (!model->has_rt_info("framework", "semint.engine"))
        throw std::runtime_error("this model is not calibrated: make one with `semint freeze`");
    const auto metadata = [&](const std::string& key) {
        return model->get_rt_info<std::string>("framework", "semint." + key);
    };
    const auto names = split(metadata("names")), units = split(metadata("units"));

    auto shape = model->input().get_partial_shape();
    shape[0] = 1;
    model->reshape(shape);
    // Left alone, OpenVINO picks a lower precision wherever the CPU has one.
    const auto precision = metadata("engine") == "openvino bf16" ? ov::element::bf16 : ov::element::f32;
    auto request = core.compile_model(model, "CPU", ov::hint::inference_precision(precision),
                                      ov::hint::performance_mode(ov::hint::PerformanceMode::LATENCY))
                       .create_infer_request();
    replay_probes(request, std::filesystem::path(argv[1]).replace_extension(".probes"), names.size());
    std::cout << metadata("guarantee") << '\n';
    if (argc == 2) return 0;

    std::ifstream frames(argv[2], std::ios::binary);
    if (!frames) throw std::runtime_error(std::string("cannot read ") + argv[2]);
    ov::Tensor image = request.get_tensor("image");
    for (size_t number = 0; frames.read(static_cast<char*>(image.data()), image.get_byte_size()); ++number) {
        request.infer();
        std::cout << "frame " << number << '\n';
        print_intervals(request, names, units);
    }
    if (frames.gcount()) throw std::runtime_error("the frames are not of the model's size");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
