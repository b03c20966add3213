// Load a frozen model with OpenVINO, replay its probes, and print intervals for frames.
//
//     intervals MODEL.onnx [FRAMES [ROWS.csv]]
//
// FRAMES holds raw frames of the model's size and layout, as `ffmpeg -f rawvideo` writes them.
// A model that takes boxes or side inputs needs ROWS.csv, with a row for each box, or else for each frame.
// Its columns are `frame` (from 0), `box_left`, `box_top`, `box_width`, `box_height` and each side input's name.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include <openvino/openvino.hpp>

namespace {

using Names = std::vector<std::string>;
// The columns of `boxes` and of `inputs`, where the model has those tensors.
using Columns = std::map<std::string, Names>;
// One frame's values for the same tensors, row after row.
using Rows = std::map<std::string, std::vector<float>>;

template <typename T>
std::vector<T> read(std::istream& file, size_t count) {
    std::vector<T> values(count);
    if (!file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T)))
        throw std::runtime_error("the .probes file is missing or cut short");
    return values;
}

std::ifstream open(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot read " + path);
    return file;
}

Names split(const std::string& text, char separator) {
    Names parts;
    std::istringstream stream(text + separator);
    for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
    return parts;
}

// A cell of ROWS.csv, which has nothing in it but a number.
float number_in(const std::string& cell) {
    char* end = nullptr;
    const float value = std::strtof(cell.c_str(), &end);
    if (cell.empty() || *end) throw std::runtime_error("'" + cell + "' in ROWS.csv is not a number");
    return value;
}

// The rows of each frame, by its number.
std::map<size_t, Rows> read_rows(const std::string& path, const Columns& columns) {
    std::ifstream file = open(path);
    std::map<size_t, Rows> frames;
    Names header;
    for (std::string line; std::getline(file, line);) {
        const Names cells = split(line.substr(0, line.find('\r')), ',');
        if (header.empty()) {
            header = cells;
            continue;
        }
        if (cells == Names{""}) continue;
        if (cells.size() != header.size()) throw std::runtime_error("this row does not fit the header: " + line);
        const auto value = [&](const std::string& name) {
            const auto place = std::find(header.begin(), header.end(), name);
            if (place == header.end()) throw std::runtime_error(path + " has no column " + name);
            return number_in(cells[place - header.begin()]);
        };
        if (!(value("frame") >= 0)) throw std::runtime_error("this row has no frame's number: " + line);
        Rows& rows = frames[static_cast<size_t>(value("frame"))];
        for (const auto& [tensor, names] : columns)
            for (const auto& name : names) rows[tensor].push_back(value(name));
    }
    return frames;
}

// Run on the frame that is already in `image`.
void infer(ov::InferRequest& request, const Columns& columns, const Rows& rows) {
    for (const auto& [name, values] : rows) {
        const size_t width = columns.at(name).size();
        ov::Tensor tensor(ov::element::f32, {values.size() / width, width});
        std::copy(values.begin(), values.end(), tensor.data<float>());
        request.set_tensor(name, tensor);
    }
    request.infer();
}

// Repeat the cells of a small picture, [rows, columns, cell] bytes, until they fill the frame.
void enlarge(const uint8_t* picture, size_t rows, size_t columns, size_t cell, ov::Tensor image) {
    const size_t height = image.get_shape()[1];
    const size_t width = image.get_size() / height / cell;
    uint8_t* out = image.data<uint8_t>();
    for (size_t y = 0; y < height; ++y)
        for (size_t x = 0; x < width; ++x)
            out = std::copy_n(picture + cell * (y * rows / height * columns + x * columns / width), cell, out);
}

// The guarantee applies only if this machine computes what the calibrated engine did.
void replay_probes(ov::InferRequest& request, const std::filesystem::path& path, const Columns& columns,
                   size_t factors) {
    std::ifstream file(path, std::ios::binary);
    const auto magic = read<char>(file, 16);
    const auto sizes = read<uint32_t>(file, 4);
    const size_t count = sizes[0];
    const size_t cells = size_t{sizes[1]} * sizes[2];
    const size_t outputs = 3 * factors + 1;
    if (std::string(magic.begin(), magic.end()) != "semint-probes-1\n" || !count || !cells || sizes[3] != factors)
        throw std::runtime_error("the .probes file is not this model's");
    const auto bounds = read<float>(file, count * 2 * outputs);
    Rows numbers;  // `boxes` come before `inputs`, in the map as in the file
    for (const auto& [tensor, names] : columns) numbers[tensor] = read<float>(file, count * names.size());
    const std::vector<uint8_t> pictures(std::istreambuf_iterator<char>(file), {});
    const size_t cell = pictures.size() / (count * cells);
    if (!cell || pictures.size() % (count * cells)) throw std::runtime_error("the .probes file is cut short");

    for (size_t probe = 0; probe < count; ++probe) {
        enlarge(&pictures[probe * cells * cell], sizes[1], sizes[2], cell, request.get_tensor("image"));
        Rows row;
        for (const auto& [tensor, names] : columns) {
            const float* first = &numbers[tensor][probe * names.size()];
            row[tensor].assign(first, first + names.size());
        }
        infer(request, columns, row);

        std::vector<float> found;
        for (const char* name : {"lower", "point", "upper"}) {
            const float* values = request.get_tensor(name).data<float>();
            found.insert(found.end(), values, values + factors);
        }
        found.push_back(*request.get_tensor("in_domain").data<bool>());
        const float* least = &bounds[probe * 2 * outputs];
        const float* most = least + outputs;
        for (size_t i = 0; i < outputs; ++i)
            if (!(least[i] <= found[i] && found[i] <= most[i]))
                throw std::runtime_error("probe " + std::to_string(probe) +
                                         " is not reproduced: calibrate and freeze for this machine's engine");
    }
    std::cout << count << " probes reproduced\n";
}

void print_intervals(ov::InferRequest& request, size_t row, const Names& names, const Names& units) {
    if (!request.get_tensor("in_domain").data<bool>()[row]) {
        std::cout << "  OUT OF DOMAIN: no guarantee applies\n";
        return;
    }
    for (size_t k = 0; k < names.size(); ++k) {
        const size_t at = row * names.size() + k;
        const auto value = [&](const char* name) { return request.get_tensor(name).data<float>()[at]; };
        // An open end has reached the edge of what the model knows, and so is no bound.
        const auto mark = [&](const char* name) { return request.get_tensor(name).data<bool>()[at] ? " (open)" : ""; };
        std::cout << "  " << names[k] << ": " << value("point") << (units[k].empty() ? "" : " ") << units[k]
                  << ", from " << value("lower") << mark("lower_open") << " to " << value("upper")
                  << mark("upper_open") << '\n';
    }
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc < 2 || argc > 4) throw std::runtime_error("usage: intervals MODEL.onnx [FRAMES [ROWS.csv]]");
    ov::Core core;
    const auto model = core.read_model(argv[1]);
    if (!model->has_rt_info("framework", "semint.engine"))
        throw std::runtime_error("this model is not calibrated: make one with `semint freeze`");
    const auto metadata = [&](const std::string& key) {
        return model->get_rt_info<std::string>("framework", "semint." + key);
    };
    const Names names = split(metadata("names"), '\t');
    const Names units = split(metadata("units"), '\t');

    Columns columns;
    std::map<std::string, ov::PartialShape> one_row;
    for (const auto& input : model->inputs()) {
        const std::string name = input.get_any_name();
        if (name == "boxes") columns[name] = {"box_left", "box_top", "box_width", "box_height"};
        if (name == "inputs") columns[name] = split(metadata("inputs"), '\t');
        one_row[name] = input.get_partial_shape();
        one_row[name][0] = 1;
    }
    const bool takes_boxes = columns.count("boxes");
    if (!takes_boxes) model->reshape(one_row);  // fixed shapes are quicker
    // Left alone, OpenVINO picks a lower precision wherever the CPU has one.
    const auto precision = metadata("engine") == "openvino bf16" ? ov::element::bf16 : ov::element::f32;
    auto request = core.compile_model(model, "CPU", ov::hint::inference_precision(precision),
                                      ov::hint::performance_mode(ov::hint::PerformanceMode::LATENCY))
                       .create_infer_request();
    replay_probes(request, std::filesystem::path(argv[1]).replace_extension(".probes"), columns, names.size());
    std::cout << metadata("guarantee") << '\n';
    if (argc == 2) return 0;

    if (columns.empty() != (argc == 3))
        throw std::runtime_error("give ROWS.csv if the model takes boxes or side inputs, and only then");
    std::map<size_t, Rows> table;
    if (argc == 4) table = read_rows(argv[3], columns);
    std::ifstream frames = open(argv[2]);
    ov::Tensor image = request.get_tensor("image");
    for (size_t number = 0; frames.read(static_cast<char*>(image.data()), image.get_byte_size()); ++number) {
        Rows rows = std::move(table[number]);
        table.erase(number);
        if (takes_boxes && rows.empty()) continue;
        if (!takes_boxes && !columns.empty() && rows["inputs"].size() != columns.at("inputs").size())
            throw std::runtime_error("frame " + std::to_string(number) + " needs exactly one row of side inputs");
        infer(request, columns, rows);
        for (size_t row = 0; row < request.get_tensor("in_domain").get_size(); ++row) {
            std::cout << "frame " << number << (takes_boxes ? ", box " + std::to_string(row) : "") << '\n';
            print_intervals(request, row, names, units);
        }
    }
    if (frames.gcount()) throw std::runtime_error("the frames are not of the model's size");
    if (!table.empty()) throw std::runtime_error("ROWS.csv has rows for frames after the last");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
