// A pass plugin that makes the policy in InlinerSizeModel.h clang's inliner. build.sh builds it.
// LLVM's own MLInlineAdvisor computes the features, as it does for a policy in training.

#include "InlinerSizeModel.h"

#include "llvm/Analysis/InlineAdvisor.h"
#include "llvm/Analysis/InlineModelFeatureMaps.h"
#include "llvm/Analysis/MLInlineAdvisor.h"
#include "llvm/Analysis/ReleaseModeModelRunner.h"
#include "llvm/Config/llvm-config.h"
#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#if __has_include("llvm/Plugins/PassPlugin.h")
#include "llvm/Plugins/PassPlugin.h"
#else
#include "llvm/Passes/PassPlugin.h"
#endif
#if LLVM_VERSION_MAJOR >= 22
#include "llvm/Analysis/IR2Vec.h"
#endif

#include <mutex>
#include <sys/mman.h>

using namespace llvm;
using mlcompopt::InlinerModel;

namespace {

// The advisor needs the module's analysis manager, which its factory isn't given. A ThinLTO link
// sets up and runs a pipeline on each of its threads.
thread_local ModuleAnalysisManager *CurrentMAM = nullptr;

// The network, overruled for the callees that the policy has an answer for.
class Obeying : public InlinerModel {
public:
  int LookupArgIndex(const std::string &Name) {
    int Index = InlinerModel::LookupArgIndex(Name);
    if (Name != "feed_cost_estimate")
      return Index;
    return CostIndex = Index < 0 ? static_cast<int>(NumFeatures) : Index;
  }
  void *arg_data(int Index) {
    return Index == static_cast<int>(NumFeatures) ? &Spare : InlinerModel::arg_data(Index);
  }
  bool Run() {
    int64_t Cost = *static_cast<int64_t *>(arg_data(CostIndex));
    if (!Cost || Cost % ForcedCost)
      return InlinerModel::Run();
    *static_cast<int64_t *>(result_data(0)) = Cost < 0;
    return true;
  }

private:
  int CostIndex = NumFeatures;
  int64_t Spare = 0;
};

std::unique_ptr<MLModelRunner> makeRunner(LLVMContext &Ctx,
                                          const std::vector<TensorSpec> &Offered) {
  // LLVM would leave an input that it doesn't know at zero, without a word.
  std::string Missing;
  for (size_t I = 0; I < InlinerModel::NumFeatures; ++I) {
    auto Fits = [I](const TensorSpec &Spec) {
      if (Spec.name() != InlinerModel::Features[I])
        return false;
      if (InlinerModel::IsEmbedding[I])
        return Spec.isElementType<float>() && Spec.getElementCount() == InlinerModel::Dimension;
      return Spec.isElementType<int64_t>() && Spec.getElementCount() == 1;
    };
    if (none_of(Offered, Fits))
      Missing += (Missing.empty() ? "" : ", ") + std::string(InlinerModel::Features[I]);
  }
  if (!Missing.empty())
    Ctx.emitError("The policy needs features that this compiler lacks: " + Missing +
                  ". Use the compiler that it was trained with (" + InlinerModel::TrainedWith +
                  "), or train a policy with this one.");
  return std::make_unique<ReleaseModeModelRunner<Obeying>>(Ctx, Offered, DecisionName);
}

// IR doesn't state its language, but only C++ has mangled names or must make progress.
bool isC(const Module &M) {
  return none_of(M, [](const Function &F) {
    return F.getName().starts_with("_Z") || (!F.isDeclaration() && F.mustProgress());
  });
}

bool isExempt(const Module &M) {
  SmallString<256> Path;
  if (sys::fs::real_path(M.getSourceFileName(), Path))
    Path = "/" + M.getSourceFileName();
  return any_of(InlinerModel::ExemptFiles,
                [&](const char *End) { return End && Path.str().ends_with(End); });
}

bool isPlaced(const Function &F) {
  return !F.isDeclaration() && !is_contained<StringRef>({"", ".text", ".text.startup", ".text.exit",
                                                         ".text.hot", ".text.unlikely"},
                                                        F.getSection());
}

bool isInterposable(const Function &F) {
  return !F.isDeclaration() && F.hasExternalLinkage() && !F.isDSOLocal();
}

// LLVM would inline a function out of its section, and one that a program may interpose.
// Returns whether the network may still decide.
bool keepToSource(Module &M) {
  bool IsAtStake = false;
  for (Function &F : M) {
    bool IsPinned = isPlaced(F) || isInterposable(F);
    IsAtStake |= IsPinned || F.getName().starts_with("llvm.objectsize.");
    if (IsPinned && F.getFnAttribute("function-inline-cost").getValueAsString().starts_with("-"))
      F.removeFnAttr("function-inline-cost");
  }
  bool IsBare = StringRef(InlinerModel::Build) == "plain" && none_of(M, [](const Function &F) {
                  return !F.isDeclaration() && F.needsUnwindTableEntry();
                });
  if (InlinerModel::Cautious && (IsAtStake || IsBare))
    return false;
  bool Magnifies = InlinerModel::Magnifier && StringRef(InlinerModel::Build) == "plain";
  for (Function &F : M) {
    if (isPlaced(F))
      F.addFnAttr("function-inline-cost", std::to_string(InlinerModel::ForcedCost));
    if (Magnifies && !F.isDeclaration() && F.hasExternalLinkage())
      F.addFnAttr("function-inline-cost-multiplier", std::to_string(InlinerModel::Magnifier));
  }
  static std::once_flag Set;
  std::call_once(Set, [] {
    for (const char *const *Limit = InlinerModel::Limits; *Limit; ++Limit) {
      auto [Name, Value] = StringRef(*Limit).split('=');
      cl::getRegisteredOptions()[Name]->addOccurrence(0, Name, Value);
    }
  });
  return true;
}

#if LLVM_VERSION_MAJOR >= 22
// The advisor adds embeddings to the features if the module's vocabulary has been read. LLVM reads
// one only from a file, so the policy's goes into a file in memory.
void readVocabulary(Module &M) {
  static std::once_flag Written;
  std::call_once(Written, [] {
    int File = memfd_create("vocabulary", MFD_CLOEXEC);
    raw_fd_ostream(File, /*shouldClose=*/false) << InlinerModel::Vocabulary;
    StringRef Option = "ir2vec-vocab-path";
    cl::getRegisteredOptions()[Option]->addOccurrence(0, Option,
                                                      "/proc/self/fd/" + std::to_string(File));
  });
  CurrentMAM->getResult<IR2VecVocabAnalysis>(M);
}
#endif

void warnOnce(const Twine &Message) {
  static std::once_flag Said;
  std::call_once(Said, [&] { errs() << "mlcompopt plugin: " << Message << "\n"; });
}

// The policy decides in the step that makes machine code, in the kind of build that it is for.
bool decides(const Module &M, ThinOrFullLTOPhase Phase) {
  using P = ThinOrFullLTOPhase;
  StringRef Wanted = InlinerModel::Build;
  bool IsMerged = M.getModuleIdentifier() == "ld-temp.o";
  StringRef Kind = Phase == P::ThinLTOPreLink || Phase == P::ThinLTOPostLink ? "thin"
                   : Phase != P::None || IsMerged                            ? "full"
                                                                             : "plain";
  if (Wanted.empty() && Kind != "plain")
    warnOnce("This policy of format 1 wasn't made for LTO, and may make the program larger.");
  if (!Wanted.empty() && Wanted != Kind) {
    warnOnce("The policy is for a " + Wanted + " build and this one is " + Kind +
             ", so it steps aside.");
    return false;
  }
  // A full-LTO link's own passes ask no advisor in training; the policy's link flags do.
  if (!Wanted.empty() && Phase != P::None && Phase != P::ThinLTOPostLink)
    return false;
  return !(InlinerModel::SkipsC && isC(M)) && !(Kind == "plain" && isExempt(M));
}

InlineAdvisor *makeAdvisor(Module &M, FunctionAnalysisManager &FAM, InlineParams Params,
                           InlineContext IC) {
  if (!decides(M, IC.LTOPhase) || !keepToSource(M))
    return new DefaultInlineAdvisor(M, FAM, Params, IC);
  // Asked only under -ml-inliner-skip-policy, for the callers that the policy is to leave alone.
  auto AskHeuristic = [&M, &FAM, Params, IC](CallBase &Call) {
    DefaultInlineAdvisor Heuristic(M, FAM, Params, IC);
    auto Advice = Heuristic.getAdvice(Call);
    Advice->recordUnattemptedInlining();
    return Advice->isInliningRecommended();
  };
#if LLVM_VERSION_MAJOR >= 22
  if (InlinerModel::Dimension)
    readVocabulary(M);
  auto Runner = [&M](const std::vector<TensorSpec> &Offered) {
    return makeRunner(M.getContext(), Offered);
  };
#else
  auto Runner = makeRunner(M.getContext(), FeatureMap);
#endif
  return new MLInlineAdvisor(M, *CurrentMAM, std::move(Runner), AskHeuristic);
}

void registerCallbacks(PassBuilder &Builder) {
  Builder.registerAnalysisRegistrationCallback([](ModuleAnalysisManager &MAM) {
    CurrentMAM = &MAM;
    MAM.registerPass([] { return PluginInlineAdvisorAnalysis(makeAdvisor); });
  });
}

} // namespace

extern "C" PassPluginLibraryInfo llvmGetPassPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "mlcompopt", LLVM_VERSION_STRING, registerCallbacks};
}
